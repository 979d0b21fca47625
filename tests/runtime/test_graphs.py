"""CUDA graphs on a real GPU. tests/simulated/ follows the same lifetimes allocation by allocation."""

import gc
import threading
import time
import weakref

import pytest
import torch

import opsmith as ops

pytestmark = pytest.mark.gpu
SLOW = 200_000_000  # clocks of torch.cuda._sleep


def constant(value, *shape, dtype="float32"):
    return ops.generate(shape, dtype, "constant", value=value, device="cuda")


def random_matrix(size=300):
    dense = torch.randint(1, 4, (size, size), device="cuda") * (torch.rand(size, size, device="cuda") < 0.05)
    dense[7] = 1
    return ops.sparse.matrix(dense.float().to_sparse_csr()), dense.float()


def reuse_freed_memory():
    """Whatever has been freed is overwritten, for as long as the result is kept."""
    gc.collect()
    shapes = ([300], [5000], [255, 255], [1 << 20])
    others = [(random_matrix(), [constant(-1, *shape) for shape in shapes]) for _ in range(8)]
    torch.cuda.synchronize()
    return others


@pytest.mark.parametrize("kernel", ["cuda.csr", "cuda.hyb", "cuda.direct", "cusparse"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_graph_keeps_a_matrix(kernel, transposed):
    (A, dense), x = random_matrix(), torch.ones(300, 32, device="cuda")
    ops.spmm(A.T if transposed else A, x, kernel=kernel)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.spmm(A.T if transposed else A, x, kernel=kernel)
    del A
    _others = reuse_freed_memory()
    x.mul_(2)
    graph.replay()
    assert torch.equal(y, (dense.T if transposed else dense) @ x)


def test_a_graph_keeps_what_a_matrixs_own_methods_read():
    A, dense = random_matrix()
    expected = dense, A.indices
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = A.to_dense(), A.indices
    del A
    _others = reuse_freed_memory()
    graph.replay()
    assert all(map(torch.equal, results, expected))


def test_a_graph_keeps_the_transpose_that_a_backward_pass_uses():
    (A, dense), x = random_matrix(), torch.ones(300, 32, device="cuda", requires_grad=True)
    _values = A.values
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        torch.autograd.grad(ops.spmm(A, x).sum(), x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        (gradient,) = torch.autograd.grad(ops.spmm(A, x).sum(), x)
    del A
    _others = reuse_freed_memory()
    graph.replay()
    assert torch.equal(gradient, dense.T @ torch.ones_like(x))


def test_a_destroyed_graph_lets_go():
    (A, _), x = random_matrix(), torch.ones(300, 32, device="cuda")
    ops.spmm(A, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.spmm(A, x)
    graph.replay()
    held = weakref.ref(A)
    del A
    assert held() is not None
    del graph
    torch.cuda.synchronize()
    deadline = time.monotonic() + 5
    while held() is not None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert held() is None


@pytest.mark.parametrize("order", ["own first", "own second", "own only"])
def test_tensors_are_captured_and_kept(order):
    w, x = constant(2**-8, 255, 255, dtype="float16"), torch.ones(255, 255, device="cuda", dtype=torch.half)
    operand = ops.Tensor.from_dlpack(x) if order == "own only" else x
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ops.matmul(*((operand, w) if order == "own second" else (w, operand)), kernel="cute")
        z = torch.from_dlpack(ops.matmul(y, operand, kernel="cute")) + 0
    del w, y
    _others = reuse_freed_memory()
    x.mul_(2)
    graph.replay()
    assert (z == torch.tensor(255 * 255 * 4 / 256).half().item()).all()


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_releasing_leaves_a_capture_whole(on_another_thread):
    (A, _), x = random_matrix(), torch.ones(300, 8, device="cuda")
    ops.spmm(A, x, kernel="cusparse")
    held = [
        A,
        A.T,
        ops.Tensor.empty([8], device="cuda"),
        torch.from_dlpack(ops.Tensor.empty([8], device="cuda")),
    ]
    del A
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = x + 1
        if on_another_thread:
            (thread := threading.Thread(target=held.clear)).start()
            thread.join()
        held.clear()
        y = y + 1
    graph.replay()
    assert (y == 3).all()


def test_releasing_an_exported_tensor_waits_for_every_stream():
    for _ in range(2):
        view = torch.from_dlpack(ops.Tensor.empty([8], device="cuda"))
        with torch.cuda.stream(side := torch.cuda.Stream()):
            view.zero_()
            torch.cuda._sleep(SLOW)
            view.zero_()
        assert not side.query()
        del view
        assert side.query()


def test_an_operand_is_read_before_its_owner_overwrites_it():
    deep = 1 << 17
    w, x = constant(1, 16, deep), torch.ones(deep, 16, device="cuda")
    x.zero_().fill_(1)
    y = ops.matmul(w, x, precision="highest", kernel="cuda.simple")  # one block, for milliseconds
    x.zero_()
    assert (torch.from_dlpack(y) == deep).all()


def test_a_cupy_graph_keeps_its_operands_temporaries_and_workspace():
    cupy = pytest.importorskip("cupy")
    with (
        cupy.cuda.Stream(non_blocking=True) as stream,
        cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc),
    ):
        a = cupy.eye(255, dtype="f2") * 2
        size = ops.explain(ops.matmul, a, a, kernel="cute").plan.workspace_bytes
        stream.begin_capture()
        cube = ops.matmul(ops.matmul(a, a, kernel="cute"), a, kernel="cute")
        graph = stream.end_capture()
        del a
        others = [cupy.zeros(count, "u1") for count in (size, cube.nbytes) * 4]
        graph.launch(stream)
        assert bool((cube == cupy.eye(255) * 8).all())
        assert not any(bool(other.any()) for other in others)


def test_indices_are_read_in_the_order_of_the_per_thread_stream():
    count = 10 << 20  # enough for several threads to read them
    indptr = torch.tensor([0, count], device="cuda")
    indices = torch.zeros(count, dtype=torch.int32, device="cuda")
    values = torch.ones(count, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(2)):  # cudaStreamPerThread
        torch.cuda._sleep(SLOW)
        indices.fill_(1)
        A = ops.sparse.csr(indptr, indices, values, (1, 2))
    assert (A.indices == 1).all()
