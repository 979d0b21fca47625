"""The sparse products as PyTorch's operators."""

import gc

import pytest
import torch

import opsmith as ops

# Unsorted columns, a duplicate and an empty row.
INDPTR, INDICES, SHAPE = [0, 3, 3, 5, 7], [2, 0, 2, 1, 4, 3, 0], (4, 5)


def matrix(device, indices=INDICES, dtype=torch.float64):
    values = torch.randn(len(indices), dtype=dtype, device=device, requires_grad=True)
    return ops.sparse.csr(*(torch.tensor(x, device=device) for x in (INDPTR, indices)), values, SHAPE)


def dense(device, *shape):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_spmm_gradcheck(device, reduce):
    A, x = matrix(device), dense(device, 5, 3)

    def function(values, x):
        return ops.spmm(A.with_values(values), x, reduce=reduce)

    assert torch.autograd.gradcheck(function, (A.values, x), nondet_tol=1e-12)
    assert torch.autograd.gradcheck(function, (A.values, x.detach()), nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(function, (A.values, x), fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_a_nan_reaches_the_gradients_of_just_the_entries_that_read_it(device, reduce):
    A, x = matrix(device), dense(device, 5, 3).detach()
    x[0, 1] = torch.nan
    ops.spmm(A, x, reduce=reduce).sum().backward()
    assert A.values.grad.isnan().tolist() == [column == 0 for column in INDICES]


def test_sddmm_gradcheck(device):
    A, inputs = matrix(device), (dense(device, 4, 3), dense(device, 3, 5))
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, y: ops.sddmm(A, x, y).values, inputs, fast_mode=True, nondet_tol=1e-12)


def test_opcheck(device):
    A, ours = matrix(device), torch.ops.opsmith
    pattern = A.indptr, A.indices, 5
    torch.library.opcheck(ours.spmm.default, (*pattern, A.values, dense(device, 5, 3), "mean"))
    torch.library.opcheck(ours.sddmm.default, (*pattern, dense(device, 4, 3), dense(device, 3, 5)))
    torch.library.opcheck(ours._spmm_transposed.default, (*pattern, A.values, dense(device, 4, 3)))


def test_a_matrix_of_another_frameworks_values_may_die_before_the_backward_pass():
    with torch.inference_mode():
        A = matrix("cpu")
        A = A.with_values(A.values.detach().numpy())
    x, expected = dense("cpu", 5, 3), torch.from_numpy(A.to_dense()).sum(0)[:, None].expand(5, 3)
    result = ops.spmm(A, x)
    del A
    gc.collect()
    result.sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_autocast_brings_the_values_to_the_features_dtype(device):
    A, x = matrix(device, dtype=torch.float32), torch.ones(5, 3, dtype=torch.bfloat16, device=device)
    with torch.autocast(device, torch.bfloat16):
        ops.spmm(A, x).sum().backward()
    assert torch.equal(A.values.grad, torch.full_like(A.values, 3))


def test_making_a_matrix_only_breaks_the_graph():
    def function(A, x):
        return ops.spmm(A.T, ops.spmm(ops.sparse.csr(A.indptr, A.indices, 2 * A.values, A.shape), x))

    A, x = matrix("cpu"), dense("cpu", 5, 3)
    expected = 2 * A.to_dense().T @ A.to_dense() @ x
    torch.testing.assert_close(
        torch.compile(function, backend="eager")(matrix("cpu").with_values(A.values), x), expected
    )


def test_a_new_matrix_of_equal_sizes_causes_no_recompile(device):
    def attend(A, x, y):
        scores = ops.sddmm(A, x, y.T)
        return ops.spmm(scores.with_values(scores.values.sigmoid() * A.values), y)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    for indices in (INDICES, INDICES[::-1]):
        A, x, y = matrix(device, indices), dense(device, 4, 3), dense(device, 5, 3)
        with torch._dynamo.config.patch(error_on_recompile=True):
            ours = compiled(A, x, y)
        entries = A.with_values(torch.ones_like(A.values)).to_dense() > 0
        theirs = (torch.where(entries, (x @ y.T).sigmoid(), 0) * A.to_dense()) @ y
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), (A.values, x, y)) for z in (ours, theirs)))
