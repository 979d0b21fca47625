"""Check, bench and tune serve an operator from its declaration alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opsmith

FOLDER = Path(__file__).with_name("declared")
pytestmark = pytest.mark.filterwarnings("ignore:left out of the race")
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from opsmith._cli import main; main()"


@pytest.fixture(scope="module")
def mine():
    return opsmith.load(FOLDER)


@pytest.fixture
def recording(mine, tmp_path):
    with opsmith.recording(tmp_path / "calls.toml"):
        mine.add_rows(torch.zeros(40, 11)[:, :8], torch.arange(30), torch.ones(30, 8))
        mine.sum_nibbles(torch.zeros(99, dtype=torch.int32), torch.tensor([0, 5, 7, 99], dtype=torch.int32))
        mine.squash(torch.ones(64), slope=True)
    return tmp_path / "calls.toml"


@pytest.mark.parametrize(("name", "gradients"), [("add_rows", 0), ("sum_nibbles", 0), ("squash", 2)])
def test_the_right_kernels_pass(mine, name, gradients):
    result = opsmith.check(name, kernel="cpu", device="cpu")
    assert result.ok, str(result)
    (summary,) = result.summaries
    assert summary.telling == summary.checked > 0 and summary.gradients_checked == gradients


@pytest.mark.parametrize(
    ("name", "kernel", "kind", "words"),
    [
        ("add_rows", "nudges_a_row", "input-changed", "of cache, which the reference leaves alone"),
        ("add_rows", "writes_a_gap", "out-of-bounds-write", "between the elements of cache"),
        ("add_rows", "does_nothing", "unwritten-output", "of cache is"),
        ("sum_nibbles", "drops_high_bits", "wrong-values", "should be"),
        ("squash", "saves_wrongly", "wrong-gradient", "gradient of x"),
        ("squash", "saves_wrongly", "wrong-values", "of slope is"),
    ],
)
def test_check_finds_each_fault(mine, name, kernel, kind, words):
    result = opsmith.check(name, kernel=f"wrong.{kernel}", device="cpu")
    assert any(each.kind == kind and words in each.message for each in result.failures), str(result)


def test_a_failure_with_a_saved_output_can_be_given_as_text(mine):
    result = opsmith.check("squash", kernel="wrong", device="cpu", cases=["x=7,slope=True"])
    assert result.failures[0].case == "x=1,slope=True"


UNSAVED = """
#include <opsmith/kernel.h>
using namespace opsmith;
const Operator op("unsaved", {input("x"), output("out"), output("copy").saved_for_backward()},
                  [](const Problem& problem) {
                    const Layout like(problem["x"].dtype, problem.device(), problem["x"].shape);
                    return Result{.outputs = {like, like}};
                  });
struct Copy : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["x"].contiguous(), "x is strided");
    offers.add();
  }
  void run(const Context&, const Call& call) const override {
    for (int64_t i = 0; i < call["x"].numel(); ++i) call["out"].as<float>()[i] = call["x"].as<float>()[i];
  }
};
const KernelOf<Copy> kernel({.name = "cpu", .operators = "unsaved", .device = DeviceKind::cpu, .saves = %s});
"""


@pytest.mark.parametrize(
    ("saves", "backward", "kind"),
    [("true", "None", "unwritten-output"), ("false", "lambda grad, copy: {'x': grad}", "wrong-gradient")],
)
def test_a_saved_output_is_checked_although_no_case_asks_for_it(tmp_path, saves, backward, kind):
    (source := tmp_path / "unsaved.cpp").write_text((UNSAVED % saves).replace("unsaved", f"saves_{saves}"))
    source.with_suffix(".py").write_text(
        "from opsmith.spec import *\n"
        f"spec = Spec(lambda x: (x + 0, x + 0), [Case(x=tensor(40))], backward={backward})"
    )
    assert [failure.kind for failure in opsmith.check(source, device="cpu").failures] == [kind]


def test_a_function_is_held_to_what_the_operator_mutates(mine):
    def in_place(cache, rows, values):
        cache[rows] += values

    def pure(cache, rows, values):
        return cache.index_add(0, rows, values)

    assert opsmith.check(in_place, like="add_rows", device="cpu").ok
    assert not opsmith.check(pure, like="add_rows", device="cpu").ok


def test_values_that_a_case_gives_are_kept(mine):
    case = "cache=4x8,rows=2:int64:constant:value=1,values=2x8"
    (failure,) = opsmith.check("add_rows", kernel="cpu", device="cpu", cases=[case]).failures
    assert "row 1 is invalid" in failure.message


def test_a_reference_that_mutates_nothing_proves_nothing(mine):
    result = opsmith.check(
        "add_rows", kernel="cpu", device="cpu", cases=["cache=4x8,rows=0:int64,values=0x8"]
    )
    assert result.summaries[0].telling == 0


@pytest.mark.parametrize(
    ("name", "kernel", "words"),
    [
        ("add_rows", "nudges_a_row", "which the reference leaves alone"),
        ("add_rows", "writes_a_gap", "between or around the elements of cache"),
        ("add_rows", "does_nothing", "its result is wrong"),
        ("sum_nibbles", "drops_high_bits", "its result is wrong"),
        ("squash", "saves_wrongly", "its result is wrong"),
    ],
)
def test_bench_refuses_each_fault_in_a_recording(recording, name, kernel, words):
    record = opsmith.bench(
        name, workloads=recording, kernel=f"wrong.{kernel}", device="cpu", rounds=3, tune=False
    )
    (race,) = record.races
    assert race["torch"].seconds and race["untuned"].seconds and race["untuned"].error < 1e-6
    assert race[f"wrong.{kernel}"].status == "refused" and words in race[f"wrong.{kernel}"].note


def test_bench_mutates_only_copies_of_the_callers_tensors(mine):
    cache = torch.zeros(6, 4)
    record = opsmith.bench(
        mine.add_rows, (cache, torch.tensor([4, 1]), torch.ones(2, 4)), rounds=3, tune=False
    )
    assert record.ok and not cache.any()


def test_a_recording_is_tuned_without_pytorch(recording):
    command = [
        sys.executable,
        "-c",
        WITHOUT_TORCH,
        "tune",
        FOLDER,
        "--workloads",
        recording,
        "--device",
        "cpu",
    ]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)
    results = json.loads(done.stdout)["results"]
    assert [each["status"] for each in results] == ["tuned"] * 3, done.stderr
    failed = {
        trial["candidate"] for each in results for trial in each["trials"] if trial["outcome"] == "failed"
    }
    faults = ("writes_a_gap", "does_nothing", "drops_high_bits", "saves_wrongly")
    assert failed == {f"wrong.{fault}" for fault in faults}
