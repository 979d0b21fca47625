"""Work goes to its operands' GPU, "cuda" is the current one, and no other GPU gets a context."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import opsmith as ops

HALF = torch.bfloat16


def empty(*shape, device):
    return torch.empty(shape, dtype=HALF, device=device)


def diagonal(device):
    """It is made on the host, since the simulated GPUs copy but don't compute."""
    return ops.sparse.csr(torch.arange(65), torch.arange(64), torch.ones(64, dtype=HALF), (64, 64)).to(device)


def tuned(device):
    with ops.tuning():
        return ops.matmul(empty(64, 64, device=device), empty(64, 64, device=device), kernel="cuda")


def own(device):
    return ops.generate([64, 64], "bfloat16", device=device)


CALLS = {
    "matmul": lambda at: ops.matmul(empty(512, 512, device=at), empty(512, 512, device=at)),
    "workspace": lambda at: ops.matmul(empty(255, 255, device=at), empty(255, 255, device=at), kernel="cute"),
    "out": lambda at: ops.matmul(empty(8, 8, device=at), empty(8, 8, device=at), out=empty(8, 8, device=at)),
    "gradient": lambda at: ops.linear(
        empty(8, 8, device=at), empty(8, 8, device=at).requires_grad_()
    ).detach(),
    "conv": lambda at: ops.conv(empty(2, 8, 9, 9, device=at), empty(8, 8, 3, 3, device=at)),
    "spmm": lambda at: ops.spmm(diagonal(at), empty(64, 32, device=at)),
    "transposed": lambda at: ops.spmm(diagonal(at).T, empty(64, 32, device=at)),
    "sparse_linear": lambda at: ops.sparse.linear(empty(32, 64, device=at), diagonal(at)),
    "attention": lambda at: ops.sparse.attention(*[empty(1, 2, 64, 64, device=at)] * 3, diagonal(at)),
    "decode": lambda at: ops.attention(
        empty(1, 8, 1, 64, device=at), *[empty(1, 2, 4096, 64, device=at)] * 2
    ),
    "own_matrix": lambda at: ops.spmm(
        diagonal(at).with_values(ops.generate([64], HALF, device=at)).T, own(at)
    ),
    "tuned": tuned,
    "generate": own,
    "fill": lambda at: ops.fill(empty(8, device=at)),
    "own_operands": lambda at: ops.matmul(own(at), own(at)),
    "mixed_operands": lambda at: ops.matmul(empty(64, 64, device=at), own(at)),
}


def expect_only(gpus, gpu, call):
    for _ in range(2):  # the second takes the path of repeated calls
        gpus.mark()
        result = call()
        assert str(result.device) == f"cuda:{gpu}"
        assert gpus.holding(gpus.address_of(result)) == gpu
        assert {launch.gpu for launch in gpus.events("launch")} == {gpu}
        assert {allocation.gpu for allocation in gpus.events("allocate")} <= {gpu}
        del result
        gc.collect(1)


def runtime_gpu(gpus):
    gpus.runtime.cudaGetDevice(ctypes.byref(index := ctypes.c_int()))
    return index.value


@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_the_second_gpu_leaves_the_first_alone(gpus, name):
    expect_only(gpus, 1, lambda: CALLS[name]("cuda:1"))
    assert gpus.with_contexts() == {1}
    assert torch.cuda.current_device() == 0


def test_calls_on_a_new_thread_leave_the_first_gpu_alone(gpus):
    for call in CALLS.values():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(expect_only, gpus, 1, lambda call=call: call("cuda:1")).result()
    assert gpus.with_contexts() == {1}


def test_cuda_means_the_current_gpu(gpus):
    torch.cuda.set_device(1)
    for call in CALLS.values():
        expect_only(gpus, 1, lambda call=call: call("cuda"))
    assert ops.Tensor.empty([4], device="cuda").device == ops.generate([4]).to("cuda").device == "cuda:1"
    assert gpus.with_contexts() == {1}


def test_cuda_means_the_runtimes_gpu_without_pytorch(gpus):
    gpus.runtime.cudaSetDevice(1)
    A = ops.sparse.csr(np.arange(3), np.arange(2), ops.generate([2]), (2, 2)).to("cuda")
    assert A.device == ops.spmm(A, ops.generate([2, 2], device="cuda")).device == "cuda:1"
    assert gpus.with_contexts() == {1} and not torch.cuda.is_initialized()


def test_cuda_means_a_gpu_that_pytorch_has_yet_to_use(gpus):
    torch.empty(1, device="cuda:1")
    assert (runtime_gpu(gpus), torch.cuda.current_device()) == (1, 0)
    assert ops.generate([4], device="cuda").device == "cuda:0"
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("current", [0, 1])
def test_two_gpus_take_turns(gpus, current):
    torch.cuda.set_device(current)
    for call in CALLS.values():
        for gpu in (0, 1):
            expect_only(gpus, gpu, lambda call=call, gpu=gpu: call(f"cuda:{gpu}"))
            assert torch.cuda.current_device() == runtime_gpu(gpus) == current


def test_a_call_takes_the_current_stream_of_its_own_gpu(gpus):
    x = empty(64, 64, device="cuda:1")
    torch.cuda.set_stream(torch.cuda.Stream(1))
    torch.cuda.set_device(0)
    ops.matmul(x, x)
    assert [(launch.gpu, launch.stream > 0) for launch in gpus.events("launch")] == [(1, True)]


def test_tensors_and_matrices_move_between_gpus(gpus):
    values = ops.generate([4])
    A = ops.sparse.csr(np.array([0, 1, 4]), np.array([2, 0, 1, 2]), values, (2, 3))
    A = A.to("cuda:1").to("cuda:0").to("cpu")
    assert np.from_dlpack(A.indices).tolist() == [2, 0, 1, 2]
    assert np.from_dlpack(A.values).tolist() == np.from_dlpack(values).tolist()
    with pytest.raises(ValueError, match="b is on cuda:1, but a is on cuda:0"):
        ops.matmul(own("cuda:0"), own("cuda:1"))


@pytest.mark.parametrize("model", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_only_code_that_can_wait_is_launched_early(gpus, model):
    for name in ("matmul", "workspace", "spmm"):
        CALLS[name]("cuda")
    launches = gpus.events("launch")
    assert launches and {launch.pdl for launch in launches} == {model == "sm_90"}


ZEROED = """
#include <opsmith/device/each.cuh>
#include <opsmith/kernel.h>
using namespace opsmith;
Result describe(const Problem& problem) { return {.outputs = {problem["x"]}}; }
const Operator op("zeroed", {input("x")}, describe);
struct Job {
  float* out;
  int64_t elements;
  template <class T> OPSMITH_HOST_DEVICE void compute(int64_t i) const { out[i] = 0; }
};
struct Zero : Plan {
  static void offer(const Problem&, Offers& offers) { offers.add(); }
  Zero(const Problem&, Planner&) {}
  void run(const Context& context, const Call& call) const override {
    device::for_each_element<float>(context, Job{call["out"].as<float>(), call["out"].numel()});
  }
};
const KernelOf<Zero> kernel({.name = "cuda", .operators = "zeroed"});
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "zeroed.cu").write_text(ZEROED)
    return str(tmp_path / "zeroed.cu")


def test_a_kernel_built_for_ampere_is_not_launched_early_on_hopper(gpus, source):
    ops.load(source, nvcc_flags=["-arch=sm_80"]).zeroed(torch.empty(8, device="cuda"))
    assert [(launch.architecture, launch.pdl) for launch in gpus.events("launch")] == [(80, False)]
