"""A matrix follows the parameter that it was made from, and nothing else from outside can change it."""

import copy
import gc
import pickle

import numpy
import pytest
import scipy.sparse
import torch
from torch import nn

import opsmith as ops
from opsmith import sparse

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta|implicitly disabled)")

DENSE = torch.tensor([[0.0, 2, 0, 3], [0, 0, 0, 0], [4, 0, 5, 6]])
# Unsorted, with a duplicate.
ROWS, COLUMNS, SHAPE = torch.tensor([2, 0, 2, 1, 0]), torch.tensor([1, 3, 1, 0, 0]), (3, 4)


def as_applied(A):
    """The dense matrix that the kernels see."""
    dtype = A.dtype if isinstance(A.dtype, torch.dtype) else getattr(torch, str(A.dtype))
    return ops.spmm(A, torch.eye(A.shape[1], dtype=dtype, device=A.device))


def by_edges(values):
    places = ROWS.to(values.device), COLUMNS.to(values.device)
    return values.new_zeros(SHAPE).index_put(places, values, accumulate=True)


def learnt_edges(device="cpu"):
    weights = nn.Parameter(torch.arange(1.0, 6, device=device))
    return weights, sparse.coo(ROWS.to(device), COLUMNS.to(device), weights, SHAPE)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("method", ["sort_indices", "sum_duplicates", "eliminate_zeros", "min"])
def test_scipy_may_rearrange_its_matrix(layout, method):
    kind = getattr(scipy.sparse, f"{layout}_array")
    source = kind(([1.0, 0, 2, 3, 4], [2, 1, 0, 2, 1], [0, 4, 4, 5]), shape=(3, 3))
    A, expected = sparse.matrix(source), source.toarray().tolist()
    getattr(source, method)()
    source.setdiag(0)
    source.eliminate_zeros()
    assert as_applied(A).tolist() == expected


@pytest.mark.parametrize("method", ["add_", "mul_", "copy_"])
@pytest.mark.parametrize("inference", [False, True])
def test_a_csr_tensor_is_followed_until_it_gets_other_entries(device, method, inference):
    with torch.inference_mode(inference):
        source = DENSE.to(device).to_sparse_csr()
        A = sparse.matrix(source)
        source.values().mul_(2)
        source.mul_(3)
        assert torch.equal(as_applied(A).cpu(), 6 * DENSE)
        getattr(source, method)(DENSE.flip(0).to(device).to_sparse_csr())
        with pytest.raises(ValueError, match="has other entries by now"):
            as_applied(A)


@pytest.mark.parametrize(
    "write",
    [
        lambda array: array.add_(2**30),
        lambda array: array.data.fill_(-7),
        lambda array: array.resize_(0),
        lambda array: ops.fill(array, "constant", value=99),
    ],
)
@pytest.mark.parametrize("name", ["indptr", "indices"])
def test_writing_to_an_index_array_leaves_the_matrix_alone(device, name, write):
    A = sparse.matrix(DENSE.to(device).to_sparse())
    arrays = {"indptr": A.indptr, "indices": A.indices}
    write(arrays[name])
    for dense in (as_applied(A), A.to_dense(), as_applied(A.T).T):
        assert torch.equal(dense.cpu(), DENSE)
    with pytest.raises(ValueError, match=r"indptr|column index"):
        sparse.csr(*arrays.values(), A.values, A.shape)
    for other in (sparse.csr(A.indptr, A.indices, A.values, A.shape), pickle.loads(pickle.dumps(A))):
        assert torch.equal(as_applied(other).cpu(), DENSE)


def test_changed_indices_make_another_matrix(device):
    A = sparse.matrix(DENSE.to(device).to_sparse())
    indices = A.indices
    indices.data.copy_(3 - indices)
    assert torch.equal(as_applied(sparse.csr(A.indptr, indices, A.values, A.shape)).cpu(), DENSE.flip(1))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_index_arrays_of_other_kinds_are_copies_too():
    A = sparse.matrix(scipy.sparse.csr_array(DENSE.numpy()))
    with pytest.raises(ValueError, match="read-only"):
        A.indices[0] = 9
    torch.from_numpy(A.indices).fill_(2**30)
    torch.from_dlpack(A.with_values(ops.Tensor.from_dlpack(A.values)).indices).fill_(2**30)
    assert torch.equal(as_applied(A), DENSE)
    assert A.indices.tolist() == [1, 3, 0, 2, 3]


@pytest.mark.parametrize(
    "derive",
    [
        lambda A: A,
        lambda A: A.T.T,
        lambda A: A.to(torch.float64),
        lambda A: A.T.to("cpu", "float64").T.to(dtype=torch.float32),
    ],
)
def test_edge_weights_train_in_the_callers_order(device, derive):
    weights, A = learnt_edges(device)
    with torch.inference_mode():
        A = derive(A)
    twin = nn.Parameter(weights.detach().clone())
    optimizer = torch.optim.SGD([weights, twin], lr=0.05, fused=True)
    for _ in range(3):
        optimizer.zero_grad()
        as_applied(A).square().sum().backward()
        by_edges(twin).square().sum().backward()
        torch.testing.assert_close(weights.grad, twin.grad)
        optimizer.step()
    torch.testing.assert_close(A.to_dense().to(twin), by_edges(twin))


def test_the_transpose_of_a_csr_matrix_follows_a_frozen_parameter_that_is_replaced():
    A = sparse.matrix(DENSE.to_sparse())
    weights = nn.Parameter(A.values.clone(), requires_grad=False)
    transposed = A.with_values(weights).T
    weights.data = -weights.data
    assert torch.equal(as_applied(transposed), -DENSE.T)


@pytest.mark.parametrize("size", [1, 9])
def test_resized_values_are_refused(size):
    weights, learnt = learnt_edges()
    direct = learnt.with_values(weights)
    weights.data = torch.ones(size)
    for A in (learnt, direct):
        for use in (as_applied, lambda A: A.T, lambda A: A.to_dense(), lambda A: A.to(dtype="float64")):
            with pytest.raises(ValueError, match=rf"shape \[{size}\], but .* 5 entries"):
                use(A)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_follows_its_own_parameter(duplicate):
    original, A = learnt_edges()
    weights, transposed = duplicate((original, A.T))
    del A
    gc.collect()
    weights.data.neg_()
    assert torch.equal(as_applied(transposed).T, -by_edges(original))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_parameter_trains(device, layout):
    source = DENSE.to(device).to_sparse(layout=layout).requires_grad_()
    A, expected = sparse.matrix(source).T, DENSE.to(device)
    for _ in range(2):
        source.grad = None
        (as_applied(A).square().sum() / 4).backward()
        with torch.no_grad():
            source.add_(source.grad, alpha=-1)
        expected = expected / 2
        assert torch.equal(as_applied(A).T, expected)


def test_a_layout_that_can_have_no_gradient_is_refused():
    with pytest.raises(ValueError, match="can't give a CSC tensor"):
        sparse.matrix(DENSE.to_sparse_csc().requires_grad_())


@pytest.mark.parametrize("layout", ["torch.coo", "torch.csr", "torch.csc", "csr", "coo", "bsr", "dia", "lil"])
def test_a_stored_false_is_no_entry(layout):
    places, flags = torch.stack([ROWS, COLUMNS]), torch.tensor([True, False, True, True, False])
    if layout.startswith("torch."):
        source = torch.sparse_coo_tensor(places, flags, SHAPE)
        if layout != "torch.coo":
            source = source.to_sparse(layout=getattr(torch, f"sparse_{layout[6:]}"))
    else:
        source = scipy.sparse.coo_array((flags.numpy(), tuple(places.numpy())), SHAPE).asformat(layout)
    A = sparse.matrix(source)
    assert (A.indptr.tolist(), A.indices.tolist(), A.values.tolist()) == ([0, 0, 1, 2], [0, 1], [1, 1])


def test_values_in_reverse_reach_a_backward_pass():
    A = sparse.matrix(DENSE.to_sparse())
    x = torch.ones(4, 1, requires_grad=True)
    ops.spmm(A.with_values(numpy.flip(A.values.flip(0).numpy())), x).sum().backward()
    assert torch.equal(x.grad[:, 0], DENSE.sum(0))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_follows_too(backend):
    weights, A = learnt_edges()
    source = DENSE.to_sparse_csr()
    transposed, shared = A.T, sparse.matrix(source)
    torch.compiler.reset()
    model = torch.compile(
        lambda x: ops.spmm(transposed, ops.spmm(shared, x)), backend=backend, fullgraph=True
    )
    for _ in range(2):
        result, expected = model(torch.eye(4)), by_edges(weights).T @ source.to_dense()
        assert torch.equal(result, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weights) for y in (result, expected)))
        weights.data.mul_(2)
        source.values().neg_()


@pytest.mark.gpu
def test_a_captured_graph_follows_a_parameter_and_outlives_the_matrix():
    weights, A = learnt_edges("cuda")
    A, x = A.T, torch.eye(3, device="cuda")
    ops.spmm(A, x)
    arrays, graph = (A.indptr, A.indices), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.spmm(sparse.csr(*arrays, A.values, A.shape), x).detach()
    del A, arrays
    gc.collect()
    litter = [torch.zeros(5, dtype=torch.int32, device="cuda") for _ in range(8)]
    weights.data.mul_(2)
    graph.replay()
    assert torch.equal(result.T, by_edges(weights))
    assert not any(each.any() for each in litter)


def test_csr_notices_that_scipy_has_sorted_the_arrays_that_it_shares():
    source = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [2, 0, 1], [0, 2, 3]), (2, 3))
    A, x = ops.sparse.csr(source.indptr, source.indices, source.data, source.shape), numpy.eye(3)
    source.data *= 2
    assert ops.spmm(A, x).tolist() == [[4, 0, 2], [0, 6, 0]]
    source.sum()
    with pytest.raises(ValueError, match="sorted in place"):
        ops.spmm(A, x)
