"""`opsmith bench --draw`."""

import json
import math
import os
from collections import Counter

import pytest
from typer.testing import CliRunner

import opsmith
from opsmith._cli import app
from opsmith._harness import targets
from opsmith._harness.bench import draws, isolate, records
from opsmith._harness.workers import Workers
from opsmith._runtime.native import core
from opsmith._spec.discovery import spec_of
from opsmith._spec.operand import allocate, strides_of
from opsmith.spec import Case, Spec, tensor

DRAWING = [op for op in core.operators() if not op.source and spec_of(op).draw]
QUICK = {"device": "cpu", "rounds": 3}
PINNED = ["a=49x33:transposed,b=33x110:transposed bfloat16", "a=888x2,b=2x250 bfloat16"]

#: A worker in which one problem crashes and another raises.
FAULTY = """
import os
from opsmith._harness.bench.draw_session import work
from opsmith._ops.pruned import reference, spec
from opsmith.spec import Case, tensor

def quantize(x):
    if len(x) == 2:
        os._exit(7)
    if len(x) == 3:
        raise ArithmeticError("not three")
    return reference.quantize(x)

def draw(chance):
    return Case(x=tensor(chance.randint(1, 4), 8))

vars(spec.quantize_rows).update(reference=quantize, draw=draw)
"""


def drawn(target, count, seed=0, groups=()):
    kinds = draws.kinds_of(target, groups)
    return [kind.workload(chance) for kind, chance in (draws.pick(kinds, seed, i) for i in range(count))]


def describe(workload):
    def stand_in(x):
        dtype = str(x.dtype or workload.dtype).removeprefix("torch.")
        return core.placeholder(x.shape, strides_of(x), 0, dtype, "cpu")

    dense, operands = workload.case.given, workload.case._operands()
    tensors = {
        n: stand_in(x) if n in dense else allocate(x, workload.dtype, "cpu") for n, x in operands.items()
    }
    return workload.operator.describe(**workload.case._bind(tensors))


def test_a_seed_gives_the_same_problems_everywhere():
    assert [each.name for each in drawn(None, 2, seed=1)] == PINNED
    assert drawn(None, 1, seed=2)[0].name != PINNED[0]


def test_the_mix_has_its_four_parts_in_each_dtype():
    mix = drawn(None, 1200)
    parts = Counter("conv" if each.group.startswith("conv") else each.group for each in mix)
    assert parts == pytest.approx(
        dict.fromkeys(["linear", "matmul.plain", "matmul.batched", "conv"], 300), abs=50
    )
    assert len({each.group for each in mix}) == 3 + 3 * 4
    assert {each.dtype for each in mix} == {"bfloat16", "float16", "float32"}


@pytest.mark.parametrize("operator", DRAWING, ids=lambda each: each.name)
def test_problems_are_valid_and_bounded_and_their_names_are_shapes(operator):
    is_sparse = any(parameter["kind"] == "prepared" for parameter in operator.parameters)
    for workload in drawn(operator, 1 if is_sparse else 100):
        description = describe(workload)
        results = sum(math.prod(shape) for _, shape, *_ in description["outputs"])
        assert workload.case._elements() + results < 1.01 * 2**28
        (again,) = targets.workloads_of(operator, "cpu", [workload.name])
        assert describe(again)["problem"] == description["problem"]


def test_a_draw_times_only_defaults_and_its_record_shows_the_same(tmp_path):
    record = opsmith.bench(draw=4, seed=1, groups="matmul.batched", dtypes=["float32"], **QUICK)
    assert record.races and record.ok
    for race in record.races:
        assert [each.name for each in race.timings] == ["torch", "untuned", "untuned again"]
        assert race.group == "matmul.batched" and race.name.endswith(" float32")
    (path := tmp_path / "record.json").write_text(records.to_json(record))
    shown = CliRunner().invoke(app, ["bench", str(path)]).stdout
    assert shown.splitlines()[0] == str(record).splitlines()[0] and "The worst against the floor" in shown


def test_the_summary(made_up_record):
    record = made_up_record((1, 8), (2, 1), (1, 2), (1, 2), (None, 1))
    record.settings |= {"draw": 5, "seed": 0}
    record.races[2].floor_seconds = 1e-9
    summary, against_peer, against_floor = str(record).split("The worst against")
    assert "tuned: geometric mean 2.000×, 25.0% under 0.9×, worst 0.500×, on 4 of 5 problems" in summary
    assert against_peer.splitlines()[2].endswith("case 1") and against_floor.splitlines()[2].endswith(
        "case 2"
    )


def test_a_draw_can_also_time_tuning_and_a_kernel(tmp_path):
    record = opsmith.bench(draw=4, seed=1, groups="matmul.batched", tune=True, kernel="cpu", **QUICK)
    (path := tmp_path / "record.json").write_text(records.to_json(record))
    race = records.read(path).races[0]
    assert [each.name for each in race.having("candidate")] == ["untuned", "tuned", "cpu"]


def test_problems_that_raise_or_crash_lose_no_others(tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(isolate, "Workers", lambda _, device: Workers("faulty", device))
    ran = CliRunner().invoke(app, "bench quantize_rows --draw=4 --seed=8 --rounds=3 --device=cpu --json")
    races = json.loads(ran.stdout)["races"]
    notes = {race["name"][2]: race["timings"][-1].get("note", "") for race in races}
    assert ran.exit_code == 1 and len(races) == 4 and races[-1]["timings"][-1]["seconds"]
    assert "status 7" in notes["2"] and "not three" in notes["3"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"target": "matmul", "draw": 0}, "at least 1"),
        ({"target": "matmul", "draw": 1, "shapes": "2x2x2"}, "takes no arguments, shapes"),
        ({"target": abs, "draw": 1}, "needs an operator"),
        ({"target": "_spmm_transposed", "draw": 1}, "its spec needs `draw="),
        ({"draw": 1, "groups": "nothing"}, "the groups are conv.pointwise"),
    ],
)
def test_wrong_use(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        opsmith.bench(**options)


def test_a_spec_draws_with_functions():
    with pytest.raises(TypeError, match="draw is"):
        Spec(abs, [], draw=[Case(x=tensor(1))])


def test_a_draw_that_is_too_large_for_the_cpu_says_so():
    ran = CliRunner().invoke(app, "bench attention --draw=2 --device=cpu")
    assert ran.exit_code and "too slow without a GPU" in str(ran.exception)


def test_a_dtype_that_no_drawn_problem_takes_is_refused():
    with pytest.raises(ValueError, match="dtype is complex64, but the drawn problems take bfloat16"):
        opsmith.bench("conv", draw=2, dtypes=["complex64"])
