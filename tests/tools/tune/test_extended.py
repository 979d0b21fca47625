"""`tune --extended`, on an operator whose kernels differ only in how long they sleep, and on matmul."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from opsmith._jit.load import binary_of
from opsmith._ops.matmul.variants import propose
from opsmith._runtime.native import core
from opsmith.spec import Spec, Variant

NAPPER = Path(__file__).with_name("napper")
LATER = """
    napper = opsmith.load(sys.argv[1]).napper
    x = np.ones(int(sys.argv[2]), np.float32)
    kernel = napper._operator.decide(x, kernel=sys.argv[3] or None)["kernel"]
    print(kernel, napper(x)[0], *opsmith.kernels("napper"))
"""


def tune(*arguments, status=0):
    command = [sys.executable, "-m", "opsmith", "tune", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def tune_napper(length, *arguments, folder=NAPPER, status=0):
    report = tune(folder, f"--shape=x={length}", "--device=cpu", *arguments, status=status)
    (result,) = report["results"]
    return result | {"outcomes": {t["candidate"]: t["outcome"] for t in result["trials"]}} | report


@pytest.fixture
def later(run_python):
    """What a new process chooses, what it computes, and the kernels that it has by then."""

    def run(length, kernel="", folder=NAPPER, **environment):
        chosen, value, *loaded = run_python(LATER, folder, length, kernel, **environment)[0].split()
        return chosen, float(value), loaded

    return run


def test_a_later_process_loads_the_winner_and_no_other(later, store, tmp_path):
    tuned = tune_napper(2, "--extended")
    assert tuned["outcomes"].keys() == {"cpu", "extra.quick", "extra.slow", "other"}
    assert (tuned["winner"], tuned["kept"]) == ("extra.quick", ["extra.quick"])

    # With only the operator's own build, to which a compiler's run would add.
    bare = tmp_path / "bare"
    shutil.copytree(store, bare / "tuning")
    shutil.copytree(store.with_name("kept"), bare / "kept")
    shutil.copytree(own := binary_of(NAPPER).parent, bare / "builds" / own.name)
    assert later(2, OPSMITH_CACHE=str(bare)) == ("extra.quick", 2, ["cpu", "extra.quick"])
    assert [folder.name for folder in (bare / "builds").iterdir()] == [own.name]

    assert later(2, "extra")[0] == "extra.quick"
    assert later(5) == ("cpu", 2, ["cpu"])
    assert tune_napper(2, "--again")["outcomes"].keys() == {"cpu", "extra.quick"}


def test_a_loser_is_not_kept(later, store):
    tuned = tune_napper(1, "--extended")
    assert (tuned["winner"], tuned["kept"], "extra.slow" in tuned["outcomes"]) == ("cpu", [], True)
    assert later(1) == ("cpu", 2, ["cpu"])
    assert not store.with_name("kept").exists()


def test_wrong_and_broken_variants_are_reported_and_cost_the_others_nothing():
    tuned = tune_napper(3, "--extended", status=1)
    assert (tuned["kept"], tuned["outcomes"]["extra.wrong"]) == (["other"], "failed")
    assert list(tuned["unbuilt"]) == ["extra.broken"]
    assert "error" in tuned["unbuilt"]["extra.broken"]


def test_a_damaged_winner_gives_way_until_it_is_kept_again(later, store, tmp_path):
    (problems := tmp_path / "problems.toml").write_text(
        'version = 1\ngroups.all = [{ operator = "napper", tensors = { x = [2] } }]'
    )
    command = (NAPPER, "--workloads", problems, "--device=cpu", "--extended", "--kernel=other")
    assert tune(*command)["kept"] == ["other"]
    assert later(2, "other")[0] == "other"

    tune_napper(2, "--extended")
    for library in store.with_name("kept").glob("*/*.so"):
        library.write_bytes(library.read_bytes()[:2000])
    assert later(2) == ("cpu", 2, ["cpu"])
    assert tune_napper(2, "--extended")["status"] == "stored"
    assert later(2)[0] == "extra.quick"


def test_a_winner_is_dropped_when_its_operator_changes(later, tmp_path):
    folder = Path(shutil.copytree(NAPPER, tmp_path / "napper"))
    (folder / "spec.py").write_text((NAPPER / "spec.py").read_text().replace("[len(x)]", "[2][1:2]"))
    tune_napper(2, "--extended", folder=folder)
    assert later(2, folder=folder)[:2] == ("extra.quick", 2)
    (folder / "nap.h").write_text((NAPPER / "nap.h").read_text().replace("kFactor = 2", "kFactor = 3"))
    assert later(2, folder=folder) == ("cpu", 3, ["cpu"])


def test_a_variants_name_is_a_kernels_name():
    with pytest.raises(ValueError, match="family"):
        Variant('a"; b', NAPPER)


def test_a_spec_like_another_does_not_take_its_variants():
    assert Spec.like("matmul").extended is None


def test_matmul_proposes_by_dtype_and_layout():

    def names(dtype, k=256, transposed=True, plain=True):
        a, b = torch.empty(256, k, dtype=dtype), torch.empty(k, 256, dtype=dtype)
        variants = propose(a, b.T.contiguous().T if transposed else b, None, plain)
        assert all(Path(variant.source).is_file() for variant in variants)
        return " ".join(variant.name for variant in variants)

    assert "cutlass.bfloat16_row_column" in names(torch.bfloat16)
    assert "half_64x208" in names(torch.bfloat16)
    assert "cutlass.float16_row_row" in names(torch.float16, transposed=False)
    assert "64x208" not in names(torch.float16, transposed=False)
    assert "cutlass" not in names(torch.float16, k=255) + names(torch.float16, plain=False) + names(
        torch.int8
    )
    assert names(torch.float64) == ""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel",
    [
        "cute.hopper_half_128x96",
        "cute.hopper_half_64x208",
        "cutlass.bfloat16_row_column_128x256_2x1_cooperative",
    ],
)
def test_a_matmul_variant_is_right_in_a_later_process(kernel, run_python):
    if not core.gpus()[0]["hopper"]:
        pytest.skip("no Hopper GPU")
    tuned = tune("linear", "--shape=520x328x1000", "--dtype=bfloat16", "--extended", f"--kernel={kernel}")
    assert tuned["kept"] == [kernel]
    program = """
        import torch
        x, weight = (torch.randint(-2, 3, (rows, 328), device="cuda").bfloat16() for rows in (520, 1000))
        result = opsmith.linear(x, weight, kernel=sys.argv[1])
        assert torch.equal(result, (x.double() @ weight.double().T).bfloat16())
        report = opsmith.check("linear", kernel=sys.argv[1], device="cuda", dtypes=["bfloat16"], seed=0)
        assert report.ok and any(summary.checked for summary in report.summaries), report
    """
    run_python(program, kernel)
