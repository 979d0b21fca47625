"""Arrays of each framework go in without a copy, and come out on its allocator and stream."""

import gc
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import opsmith as ops
from opsmith._runtime.native import core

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


class Producer:
    """An array of a framework that Opsmith doesn't know, which exports as `export` does."""

    def __init__(self, export):
        self.array, self.export = np.ones((2, 2)), export

    def __dlpack__(self, **options):
        return self.export(self.array, **options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def copy_unless_forbidden(array, copy=None, **options):
    return (array if copy is False else array.copy()).__dlpack__(**options)


def copy_or_refuse(array, copy=None, **options):
    if copy is False:
        raise BufferError("a copy can't be avoided")
    return array.copy().__dlpack__(**options)


def copy_and_say_so(array, copy=None, **options):
    return array.__dlpack__(copy=True, **options)


def share_as_before_dlpack_1(array, stream=None):
    return array.__dlpack__()


@pytest.mark.parametrize("export", [copy_unless_forbidden, share_as_before_dlpack_1])
def test_an_output_is_written_in_its_own_memory(export):
    out = Producer(export)
    ops.matmul(np.ones((2, 3)), np.ones((3, 2)), out=out)
    assert (out.array == 3).all()
    ops.fill(ops.Tensor.from_dlpack(out), "constant", value=5)
    assert (out.array == 5).all()


@pytest.mark.parametrize("export", [copy_or_refuse, copy_and_say_so])
def test_an_array_that_is_exported_as_a_copy_is_read_but_never_written(export):
    array = Producer(export)
    assert (ops.matmul(np.ones((2, 2)), array) == 2).all()
    with pytest.raises(ValueError, match="out is exported only as a copy"):
        ops.matmul(np.ones((2, 3)), np.ones((3, 2)), out=array)
    with pytest.raises(ValueError, match="read-only"):
        ops.fill(ops.Tensor.from_dlpack(array))


def test_an_export_says_that_it_is_a_copy():
    tensor = ops.generate([2, 2], "float64")
    with pytest.raises(ValueError, match="exported only as a copy"):
        ops.fill(Producer(lambda _, **options: tensor.__dlpack__(**options | {"copy": True})))


def test_a_read_only_tensor_is_never_shared_through_a_capsule_that_cannot_say_so():
    array = np.ones(4)
    array.flags.writeable = False
    tensor = ops.Tensor.from_dlpack(array)
    assert not np.from_dlpack(tensor).flags.writeable and np.shares_memory(np.from_dlpack(tensor), array)
    assert torch.from_dlpack(tensor.__dlpack__()).add_(1).tolist() == [2] * 4
    assert (array == 1).all()
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)


ROUTES = {
    "repeated": lambda w, x: ops.matmul(x, w),
    "out": lambda w, x: ops.matmul(x, x, out=w),
    "gradient": lambda w, x: ops.matmul(x.clone().requires_grad_(), w),
    "dispatcher": lambda w, x: torch.ops.opsmith.matmul(x, w),
    "fill": lambda w, x: ops.fill(w),
    "from_dlpack": lambda w, x: ops.Tensor.from_dlpack(w),
}


@pytest.mark.parametrize("route", [*ROUTES, "negated"])
@pytest.mark.parametrize(("start", "left"), [(0, 0), (64, 0), (64, 64 + 3 * 8 + 3)])
def test_a_view_past_the_end_of_its_storage_is_refused(device, route, start, left):
    flat, x = torch.ones(200, device=device), torch.ones(4, 4, device=device)
    w = flat.as_strided((4, 4), (8, 1), start)
    if route == "negated":
        w, route = w._neg_view(), "repeated"
    flat.untyped_storage().resize_(4 * (start + 3 * 8 + 4))  # just enough
    ROUTES[route](w, x)
    flat.untyped_storage().resize_(4 * left)
    with pytest.raises(ValueError, match="past its storage, which has been freed or shrunk"):
        ROUTES[route](w, x)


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
@pytest.mark.parametrize("imports", ["opsmith; opsmith._runtime.machine.libraries(); import torch", "torch"])
def test_cudnn_is_pytorchs_copy_in_either_import_order(imports):
    script = f"""
import opsmith._runtime.machine, {imports}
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
