"""A kernel from Planner::compile on a real GPU. tests/simulated/test_compile.py covers the caches."""

import os
import subprocess
import sys

import pytest
import torch

import opsmith
from opsmith._runtime import machine

with_example = pytest.mark.parametrize("example", ["small_matmul"], indirect=True)
PROGRAM = """
import sys, numpy, opsmith
a = opsmith.generate([5, 7, 7], "float32", "constant", value=2, device="cuda")
print(numpy.from_dlpack(opsmith.load(sys.argv[1]).small_matmul(a, a).to("cpu")).sum())
"""


def operands(batch, m, n, k, dtype=torch.float32):
    """Small integers, whose sums are exact in every dtype."""
    return [torch.randint(-2, 3, shape).to("cuda", dtype) for shape in [(batch, m, k), (batch, k, n)]]


def product(a, b):
    return (a.cpu().double() @ b.cpu().double()).to(a)


def test_doctor_shows_nvrtc():
    (nvrtc,) = (library for library in machine.libraries() if library.name == "nvrtc")
    assert nvrtc.version.startswith("13.") and "libnvrtc.so.13" in nvrtc.detail


@pytest.mark.gpu
@with_example
def test_the_result_is_right(example):
    small_matmul = opsmith.load(example).small_matmul
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        a, b = operands(1001, 3, 5, 4, dtype)
        assert torch.equal(small_matmul(a, b), product(a, b))
        assert torch.equal(small_matmul(b.mT, a.mT), product(a, b).mT)


@pytest.mark.gpu
@with_example
def test_a_second_process_is_served_from_the_disk(example, tmp_path):
    environment = os.environ | {"OPSMITH_CACHE": str(tmp_path), "OPSMITH_LOG": "1"}
    for compilations in (1, 0):
        command = [sys.executable, "-c", PROGRAM, example]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert float(done.stdout) == 5 * 7 * 7 * 7 * 4
        assert done.stderr.count("opsmith: compiled small_matmul<float>") == compilations


@pytest.mark.gpu
@with_example
def test_a_capture_without_a_warm_up_is_refused(example):
    small_matmul = opsmith.load(example).small_matmul
    a, b = operands(9, 11, 2, 13)  # No other test has loaded a kernel for these sizes.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="make the same call once before capturing"):
            small_matmul(a, b)
        doubled = a * 2
    graph.replay()
    assert torch.equal(doubled, a * 2)
    assert torch.equal(small_matmul(a, b), product(a, b))


@pytest.mark.gpu
@with_example
def test_a_graph_replays_after_a_warm_up(example):
    small_matmul = opsmith.load(example).small_matmul
    a, b = operands(300, 2, 6, 3)
    small_matmul(a[:10], b[:10])  # The graph's batch size gets its own plan, from the same kernel.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = small_matmul(a, b)
    for _ in range(2):
        a.copy_(operands(300, 2, 6, 3)[0])
        graph.replay()
        assert torch.equal(out, product(a, b))
