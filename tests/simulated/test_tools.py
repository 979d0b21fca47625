"""The checker and the timer keep to one GPU. Their verdicts mean nothing here, since no kernel computes."""

import pytest
import torch

import opsmith as ops
from opsmith._harness.bench import roofline, timers

CURRENT_AND_ASKED = [(0, "cuda:1"), (1, "cuda")]


def without_cublas():
    """The references need only give the right shape."""
    torch.Tensor.__matmul__ = torch.matmul = lambda a, b: (a[:, :1] * b[:1]).contiguous()


def check(device):
    ops.check("matmul", device=device, dtypes=["float32"], kernel="cuda.simple", cases=["a=8x8,b=8x8"])


def expect_only_the_second(gpus, current):
    assert {launch.gpu for launch in gpus.events("launch") if "simple_gemm" in launch.name} == {1}
    assert gpus.with_contexts() == {1} and torch.cuda.current_device() == current


@pytest.mark.parametrize(("current", "device"), CURRENT_AND_ASKED)
def test_check(gpus, current, device):
    without_cublas()
    if current:
        torch.cuda.set_device(current)
    check(device)
    expect_only_the_second(gpus, current)
    assert gpus.events("capture")


def test_check_follows_the_current_gpu(gpus):
    without_cublas()
    for gpu in (0, 1):
        torch.cuda.set_device(gpu)
        gpus.mark()
        check("cuda")
        assert {event.gpu for event in gpus.events("launch", "capture")} == {gpu}


@pytest.mark.parametrize(("current", "device"), CURRENT_AND_ASKED)
def test_bench(gpus, current, device):
    without_cublas()
    timers.launches_in = lambda graph: ["a kernel"]
    roofline.refuse_impossible = lambda *_: None
    if current:
        torch.cuda.set_device(current)
    ops.bench(
        "matmul",
        shapes="a=8x8,b=8x8",
        dtypes=["float32"],
        kernel="cuda.simple",
        device=device,
        rounds=3,
        compile=False,
        cache="warm",
    )
    expect_only_the_second(gpus, current)


@pytest.mark.parametrize(("current", "device"), CURRENT_AND_ASKED)
def test_tune(gpus, current, device):
    if current:
        torch.cuda.set_device(current)
    a = torch.empty(8, 24 + current, device=device)
    with ops.tuning():
        ops.matmul(a, a.T, kernel="cuda.simple")
    assert ops.explain("matmul", a, a.T, kernel="cuda.simple").plan.why == "the stored winner"
    assert any("reduce_kernel" in launch.name for launch in gpus.events("launch"))
    expect_only_the_second(gpus, current)
