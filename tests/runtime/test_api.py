"""The matmul family's meaning, and what callers are told when they get it wrong."""

import json
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import opsmith as ops


def integers(*shape, dtype=torch.float32, device="cpu"):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


@st.composite
def strided(draw, shape):
    """Small integers of this shape, with the axes stored in any order, with gaps, or broadcast."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, 0])) for _ in shape]
    stored = integers(*(max(shape[axis] * steps[axis], 1) for axis in order))
    strides = [stored.stride(order.index(axis)) * steps[axis] for axis in range(len(shape))]
    return stored, tuple(shape), strides


@st.composite
def operands(draw):
    m, k, n = (draw(st.sampled_from([0, 1, 1, 2, 3, 8])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=4))

    def shape(matrix):
        if draw(st.integers(0, 5)) == 0:
            return [k]
        kept = batch[draw(st.integers(0, len(batch))) :]
        return [draw(st.sampled_from([size, size, 1])) for size in kept] + matrix

    return draw(strided(shape([m, k]))), draw(strided(shape([k, n])))


def test_any_shapes_and_strides_agree_with_pytorch(device):
    @settings(max_examples=300, deadline=None, derandomize=True, database=None)
    @given(operands())
    def agree(pair):
        a, b = (stored.to(device).as_strided(shape, strides) for stored, shape, strides in pair)
        product = a @ b
        assert torch.equal(ops.matmul(a, b), product)
        c = integers(*product.shape[-1:], device=device)
        assert torch.equal(ops.addmm(c, a, b, alpha=2, beta=-3), 2 * product - 3 * c)
        if b.dim() <= 2:
            residual = integers(*product.shape, device=device)
            result = ops.linear(a, b.t(), c, activation="relu", residual=residual)
            assert torch.equal(result, F.relu(product + c) + residual)

    agree()


@pytest.mark.parametrize(
    "dtype", ["float64", "float16", "bfloat16", "uint8", "int32", "int64", "complex64", "complex128"]
)
def test_the_result_keeps_the_dtype(device, dtype):
    dtype = getattr(torch, dtype)
    a, b = integers(5, 7, dtype=dtype), integers(7, 3, dtype=dtype)
    result = ops.matmul(a.to(device), b.to(device))
    assert result.dtype == dtype
    assert torch.equal(result.cpu(), a @ b)


def test_int8_gives_int32(device):
    a = torch.full((2, 64), -128, dtype=torch.int8, device=device)
    assert ops.matmul(a, a.T).tolist() == [[64 * 128 * 128] * 2] * 2


@pytest.mark.parametrize("b_shape", [(32, 128), (1, 32, 128)])
def test_a_shared_matrix_folds_the_batch(device, b_shape):
    a, b = (integers(*shape, dtype=torch.bfloat16, device=device) for shape in [(4, 10, 128, 32), b_shape])
    plan = ops.explain(ops.matmul, a, b).plan
    assert "one 5120×32×128 product" in plan.notes[0]
    assert device == "cpu" or plan.workspace_bytes == 0


def test_a_batch_that_cannot_fold_is_broadcast():
    explanation = ops.explain("matmul", integers(6, 5), integers(3, 5, 4))
    assert "a is broadcast by batch stride 0" in explanation.plan.notes
    assert "runs cpu" in str(explanation)
    assert set(explanation.declined) == set(ops.kernels("matmul")) - {"cpu"}


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cute.hopper", "cute.ampere", "cublas", "cublaslt"])
def test_transposed_operands_are_read_in_place(kernel):
    x = integers(256, 256, dtype=torch.float16, device="cuda")
    for a, b in [(x, x), (x.T, x), (x, x.T), (x.T, x.T)]:
        plan = ops.explain(ops.matmul, a, b, kernel=kernel).plan
        assert plan.tensor_cores
        assert not any("copies" in note for note in plan.notes)


def test_a_forced_kernel_never_falls_back():
    with pytest.raises(ops.Unsupported, match="cublas: it runs on a GPU, and the tensors are on cpu"):
        ops.matmul(integers(2, 2), integers(2, 2), kernel="cublas")


X = torch.ones(2, 2)
BAD_CALLS = [
    (ValueError, "b has shape [3,2]", lambda out: ops.matmul(X, torch.ones(3, 2), out=out)),
    (ValueError, "don't broadcast", lambda out: ops.matmul(X.expand(2, 2, 2), X.expand(3, 2, 2), out=out)),
    (ValueError, "a has no dimensions", lambda out: ops.matmul(torch.tensor(1.0), X, out=out)),
    (ValueError, "out has shape [2,2]", lambda out: ops.matmul(X, torch.ones(2, 3), out=out)),
    (ValueError, "a has rank 17", lambda out: ops.matmul(torch.ones([1] * 17), X, out=out)),
    (ValueError, "precision is 'low'", lambda out: ops.matmul(X, X, precision="low", out=out)),
    (ValueError, "kernel is 'fast'", lambda out: ops.matmul(X, X, kernel="fast", out=out)),
    (ValueError, "activation is 'tanh'", lambda out: ops.linear(X, X, activation="tanh", out=out)),
    (ValueError, "bias has shape [3]", lambda out: ops.linear(X, X, torch.ones(3), out=out)),
    (ValueError, "out overlaps c without", lambda out: ops.addmm(out.T, X, X, out=out)),
    (ValueError, "a requires a gradient", lambda out: ops.matmul(X.clone().requires_grad_(), X, out=out)),
    (TypeError, "b has dtype float64", lambda out: ops.matmul(X, X.double(), out=out)),
    (TypeError, "out has dtype float32", lambda out: ops.matmul(X.half(), X.half(), out=out)),
    (TypeError, "out_dtype is float16", lambda out: ops.matmul(X, X, out_dtype=torch.half, out=out)),
    (TypeError, "a has dtype bool", lambda out: ops.matmul(X.bool(), X.bool(), out=out)),
    (TypeError, "support: int16", lambda out: ops.matmul(X.short(), X.short(), out=out)),
    (TypeError, "b has type list", lambda out: ops.matmul(X, [[1.0]], out=out)),
    (TypeError, "argument b is missing", lambda out: ops.matmul(X, None, out=out)),
    (TypeError, "b can't be viewed", lambda out: ops.matmul(X, X.to_sparse(), out=out)),
    (TypeError, "alpha is 'two'", lambda out: ops.addmm(X, X, X, alpha="two", out=out)),
    (TypeError, "beta is complex", lambda out: ops.addmm(X, X, X, beta=1j, out=out)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[row[1] for row in BAD_CALLS])
def test_bad_input_is_named_and_nothing_is_written(error, message, call):
    out = torch.full((2, 2), 7.0)
    with pytest.raises(error, match=re.escape(message)):
        call(out)
    assert (out == 7).all()


def test_interleaved_slices_of_one_buffer_do_not_overlap(device):
    buffer = integers(4, 8, device=device)
    expected = buffer[:, :4] @ buffer[:, :4]
    assert torch.equal(ops.matmul(buffer[:, :4], buffer[:, :4], out=buffer[:, 4:]), expected)


def test_importing_needs_no_framework():
    script = "import sys, opsmith; assert not {'torch', 'jax', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_doctor_says_what_it_found():
    report = subprocess.run(
        [sys.executable, "-m", "opsmith", "doctor", "--json"], check=True, capture_output=True
    )
    components = {row["name"]: row for row in json.loads(report.stdout)}
    assert components["runtime"]["version"].startswith("13.")
    assert "cuda:0" in components or "cpu kernels" in components["GPU"]["detail"]
