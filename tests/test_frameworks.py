"""Arrays of each framework go in without a copy, and come out on its allocator and stream."""

import gc
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import opsmith as ops
from opsmith._native import core

SLOW = 200_000_000  # clocks of torch.cuda._sleep: long enough that unordered work would run first


def test_numpy_with_negative_strides_and_read_only_memory():
    a = np.arange(12.0).reshape(3, 4)[::-1, ::-2]
    a.flags.writeable = False
    result = ops.matmul(a, a.T)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, a @ a.T)
    with pytest.raises(ValueError, match="out is read-only"):
        ops.matmul(np.ones((3, 3)), np.ones((3, 2)), out=a)


def test_the_result_has_the_first_inputs_type():
    assert type(ops.matmul(np.ones((2, 2), np.float32), torch.ones(2, 2))) is np.ndarray
    assert (
        type(ops.matmul(torch.nn.Parameter(torch.ones(2, 2), False), np.ones((2, 2), np.float32)))
        is torch.Tensor
    )


def test_jax(device):
    import jax

    with jax.default_device(jax.devices(device)[0]):
        x = jax.numpy.arange(64.0 * 64).reshape(64, 64) % 5
        result = ops.matmul(x + 1, x)  # the first operand dies while the work may still be queued
        assert isinstance(result, jax.Array)
        assert result.devices() == x.devices()
        np.testing.assert_array_equal(result, (np.asarray(x) + 1) @ np.asarray(x))
        with pytest.raises(TypeError, match="out is an immutable"):
            ops.matmul(x, x, out=result)
        with pytest.raises(TypeError, match=r"matmul: a can't be viewed as a dense tensor: .*Tracer"):
            jax.jit(ops.matmul)(x, x)


def test_tensors_share_memory_both_ways(device):
    source = torch.arange(6.0, device=device).reshape(2, 3).T
    tensor = ops.Tensor.from_dlpack(source)
    assert (tensor.shape, tensor.strides, tensor.dtype) == ((3, 2), (1, 3), "float32")
    address = source.data_ptr()
    del source
    gc.collect()
    assert torch.from_dlpack(tensor).data_ptr() == address
    product = ops.matmul(tensor, ops.generate([2, 1], distribution="constant", value=1, device=device))
    assert type(product) is ops.Tensor
    assert np.from_dlpack(product.to("cpu")).tolist() == [[3], [5], [7]]


def test_a_tensor_keeps_its_owners_protection():
    array = np.ones((2, 2))
    array.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ops.fill(ops.Tensor.from_dlpack(array))


def test_weights_work_under_no_grad_and_writes_are_seen_by_autograd():
    layer = torch.nn.Linear(4, 3)
    x, out = torch.randn(2, 4), torch.empty(2, 3)
    with torch.no_grad():
        ops.linear(x, layer.weight, layer.bias, out=out)
        torch.testing.assert_close(out, layer(x))
    assert out._version == 1


def test_tensors_with_no_memory_are_refused_among_other_arrays():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2, 2)
    for tensor in (fake, torch.ones(2, 2, device="meta")):
        with pytest.raises(TypeError, match="matmul: a "):
            ops.matmul(tensor, np.ones((2, 2), np.float32))


def test_the_plan_cache_is_bounded():
    for n in range(1, 2500):
        ops.matmul(np.ones((1, n)), np.ones(n))
    assert core.cached_plans() == 2048


@pytest.mark.gpu
def test_devices_must_match():
    with pytest.raises(ValueError, match="b is on cpu, but a is on cuda:0"):
        ops.matmul(torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


@pytest.mark.gpu
def test_pytorch_supplies_the_memory_and_the_stream():
    a = torch.zeros(255, 255, device="cuda", dtype=torch.half)
    ops.matmul(a, a, kernel="cute")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        a.fill_(1)
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        result = ops.matmul(a, a, kernel="cute")
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 2  # output and workspace
        assert (result == 255).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cute", "cublas", "cublaslt"])
def test_a_first_call_can_be_captured(kernel):
    script = f"""
import torch, opsmith
a = torch.zeros(200, 200, device="cuda", dtype=torch.half)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = opsmith.matmul(a, a, kernel={kernel!r})
a.fill_(1)
graph.replay()
assert (result == 200).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("imports", ["opsmith; opsmith._machine.libraries(); import torch", "torch"])
def test_cudnn_is_pytorchs_copy_in_either_import_order(imports):
    script = f"""
import opsmith._machine, {imports}
x = torch.ones(1, 8, 8, 8, device="cuda", dtype=torch.half)
assert (torch.conv2d(x, x) == 512).all()
assert (opsmith.matmul(x, x, kernel="cudnn_frontend") == 8).all()
folders = {{line.split()[-1].rpartition("/")[0] for line in open("/proc/self/maps") if "libcudnn" in line}}
assert len(folders) == 1, folders
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_cupy_supplies_the_memory_and_the_stream_and_can_capture():
    cupy = pytest.importorskip("cupy")
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        a = cupy.ones((64, 64), cupy.float16)
        used = cupy.get_default_memory_pool().used_bytes()
        result = ops.matmul(a, a)
        assert cupy.get_default_memory_pool().used_bytes() == used + result.nbytes
        assert type(result) is cupy.ndarray
        stream.begin_capture()
        ops.matmul(a, a, out=result)
        graph = stream.end_capture()
        a *= 2
        graph.launch(stream)
        assert bool((result == 256).all())


@pytest.mark.gpu
def test_another_frameworks_operand_is_waited_for():
    own = ops.generate([64, 64], distribution="constant", value=1, device="cuda")
    late = torch.zeros(64, 64, device="cuda")
    ops.matmul(own, late)
    torch.cuda._sleep(SLOW)
    late.fill_(1)
    assert (torch.from_dlpack(ops.matmul(own, late)) == 64).all()


@pytest.mark.gpu
def test_pytorchs_float32_setting_is_followed(monkeypatch):
    a = torch.ones(64, 64, device="cuda")
    assert "precision=highest" in ops.explain(ops.matmul, a, a).problem
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert "precision=tf32" in ops.explain(ops.matmul, a, a).problem
    assert "precision=highest" in ops.explain(ops.matmul, a, a, precision="highest").problem


@pytest.mark.gpu
@pytest.mark.timing
@pytest.mark.parametrize("size", [16, 64, 256])
def test_a_small_call_takes_half_of_pytorchs_host_time(size):
    a = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    calls = 500
    times = {ops.matmul: [], torch.matmul: []}
    for _ in range(15):
        for function, samples in times.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                function(a, a)
            samples.append((time.perf_counter() - start) / calls * 1e6)
    ours, theirs = (np.median(samples) for samples in times.values())
    print(f"{size}×{size}: {ours:.1f} µs against {theirs:.1f} µs")
    assert ours <= 0.5 * theirs
