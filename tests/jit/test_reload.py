import numpy as np
import pytest
import torch

import opsmith
from opsmith._runtime.native import core
from opsmith._runtime.operators import Function

# An outer product of 3 by 5, and nothing else, so that other tests' matmul is undisturbed.
OUTER = """\
#include <opsmith/kernel.h>
using namespace opsmith;
struct Outer : Plan {
  static void offer(const Problem& problem, Offers& offers) {
    require(problem["a"].shape == Dims{3, 1} && problem["b"].shape == Dims{1, 5}, "it takes one shape");
    for (int tile : {1, 2}) offers.add({{"tile", tile}});
  }
  void run(const Context&, const Call& call) const override {
    const float *a = call["a"].as<float>(), *b = call["b"].as<float>();
    for (int i = 0; i < 15; ++i) call["out"].as<float>()[i] = a[i / 5] * b[i % 5];
  }
};
const KernelOf<Outer> kernel({.name = "mine.outer", .operators = "matmul", .device = DeviceKind::cpu});
"""
NOTHING_MORE = '#include <opsmith/kernel.h>\nconst opsmith::Operator op("left_over", {}, nullptr);\n'

FILL = """\
#include <opsmith/kernel.h>
using namespace opsmith;
__global__ void set(float* out) { *out = VALUE; }
const Operator op("reloaded_fill", {input("x")}, [](const Problem& p) { return Result{{p["x"]}}; });
struct Fill : Plan {
  void run(const Context& context, const Call& call) const override {
    set<<<1, VALUE, 0, context.stream>>>(call["out"].as<float>());
  }
};
const KernelOf<Fill> kernel({.name = "cuda", .operators = "reloaded_fill"});
"""


def test_a_changed_static_constant_is_seen_and_old_functions_keep_theirs(source):
    old = source.write(2).load()
    assert source.factor(old) == 2
    new = source.write(3).load()
    assert (source.factor(old), source.factor(new)) == (2, 3)
    assert source.factor(Function(source.name)) == 3


def test_a_failed_build_leaves_the_last_version(source):
    source.write(2).load()
    with pytest.raises(opsmith.BuildError):
        source.write("misspelt").load()
    assert source.factor(Function(source.name)) == 2


def test_loading_an_unchanged_file_keeps_its_plans(source):
    source.write(2).factor()
    plans = core.cached_plans()
    source.factor()
    assert core.cached_plans() == plans


def test_a_name_that_is_taken_is_refused(source):
    source.write(2).load()
    other = source.path.with_name("copy.cpp")
    other.write_text(source.path.read_text())
    with pytest.raises(ValueError, match=f"already defined by .*{source.path.name}"):
        opsmith.load(other)


def test_a_kernel_added_to_matmul_is_raced_and_an_edit_retires_its_win(tmp_path):
    file = tmp_path / "outer.cpp"
    file.write_text(OUTER)
    a, b = np.arange(3, dtype=np.float32)[:, None], np.arange(5, dtype=np.float32)[None]
    try:
        assert opsmith.load(file).__all__ == ["matmul"]
        offered = [
            name for name, _ in core.find_operator("matmul").candidates(a, b, kernel="mine")["candidates"]
        ]
        assert offered == ["mine.outer:tile=1", "mine.outer:tile=2"]
        assert opsmith.explain("matmul", a, b).plan.kernel == "cpu"
        with opsmith.tuning():
            assert np.array_equal(opsmith.matmul(a, b, kernel="mine"), a @ b)
        assert opsmith.explain("matmul", a, b, kernel="mine").plan.why == "the stored winner"

        file.write_text(OUTER + "// edited\n")
        opsmith.load(file)
        assert opsmith.explain("matmul", a, b, kernel="mine").plan.why == "the first by rank"
    finally:
        file.write_text(NOTHING_MORE)
        opsmith.load(file)
    assert "mine.outer" not in opsmith.kernels("matmul")


@pytest.mark.gpu
def test_a_captured_graph_keeps_the_old_code_and_launch_errors_are_raised(tmp_path):
    file = tmp_path / "fill.cu"
    file.write_text(FILL)
    old = opsmith.load(file, defines={"VALUE": 2}).reloaded_fill
    x = torch.zeros(1, device="cuda")
    old(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = old(x)

    new = opsmith.load(file, defines={"VALUE": 3}).reloaded_fill
    assert new(x).item() == 3
    captured.zero_()
    graph.replay()
    assert (captured.item(), old(x).item()) == (2, 2)

    too_many_threads = opsmith.load(file, defines={"VALUE": 4096}).reloaded_fill
    with pytest.raises(RuntimeError, match="launching kernel cuda"):
        too_many_threads(x)
