"""Making sparse matrices, and what the checker can't see of their products."""

import copy
import gc
import pickle
import threading

import numpy
import pytest
import scipy.sparse
import torch

import opsmith as ops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta|implicitly disabled)")

DENSE = torch.tensor([[0.0, 2, 0, 3], [0, 0, 0, 0], [4, 0, 5, 6]])


def csr(indptr, indices, values, shape, device="cpu", index=torch.int64):
    arrays = (torch.tensor(each, dtype=index, device=device) for each in (indptr, indices))
    return ops.sparse.csr(*arrays, torch.tensor(values, dtype=torch.float32, device=device), shape)


def random_matrix(rows, columns, density, device):
    mask = torch.rand(rows, columns, generator=torch.Generator().manual_seed(rows)) < density
    dense = (mask * ops.fill(torch.empty(rows, columns), "small_integers", low=1, high=4)).to(device)
    return ops.sparse.matrix(dense.to_sparse_csr()), dense


@pytest.mark.parametrize("index", [torch.int32, torch.int64])
def test_unsorted_and_repeated_columns_keep_their_order(device, index):
    A = csr([0, 3], [2, 0, 2], [1, 2, 3], (1, 3), device, index)
    x = torch.tensor([[1.0], [10], [100]], device=device)
    assert (A.indices.tolist(), A.nnz, A.to_dense().tolist()) == ([2, 0, 2], 3, [[2, 0, 4]])
    results = [ops.spmm(A, x, reduce=reduce).item() for reduce in ("sum", "mean", "max", "min")]
    assert results == [402, 134, 300, 2]


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_reductions_are_pytorchs(device, reduce):
    A, dense = random_matrix(40, 30, 0.05, device)
    x = torch.randn(30, 9)
    expected = torch.sparse.mm(dense.cpu().to_sparse_csr(), x, reduce)
    torch.testing.assert_close(ops.spmm(A, x.to(device), reduce=reduce).cpu(), expected)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_coo,
        torch.Tensor.to_sparse_csc,
        lambda dense: dense.to_sparse_bsr((1, 2)),
        lambda dense: dense.long().to_sparse_coo(),
    ],
)
def test_from_pytorch(device, convert):
    A = ops.sparse.matrix(convert(DENSE.to(device)))
    assert A.shape == (3, 4)
    assert A.to_dense().tolist() == DENSE.tolist()
    assert A.T.to_dense().tolist() == DENSE.T.tolist()


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_from_scipy(layout, dtype):
    A = ops.sparse.matrix(scipy.sparse.coo_array(DENSE.numpy().astype(dtype)).asformat(layout))
    x = numpy.arange(8, dtype=A.dtype).reshape(4, 2)
    assert isinstance(product := ops.spmm(A, x), numpy.ndarray)
    assert product.tolist() == (DENSE.numpy() @ x).tolist()
    assert A.T.to_dense().tolist() == DENSE.T.tolist()


@pytest.mark.parametrize("framework", ["jax.numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def test_other_frameworks_keep_their_arrays(framework):
    module = pytest.importorskip(framework)
    rows, columns = (module.asarray(each.astype("int32")) for each in DENSE.numpy().nonzero())
    A = ops.sparse.coo(rows, columns, module.asarray(DENSE[DENSE != 0].numpy()), (3, 4))
    product = ops.spmm(A.T, module.eye(3, dtype="float32"))
    assert type(product) is type(A.indices) is type(A.to_dense()) is type(rows)
    assert product.tolist() == A.to_dense().T.tolist() == DENSE.T.tolist()


def test_coo_is_sorted_and_keeps_duplicates(device):
    pairs = torch.tensor([[2, 1], [0, 3], [2, 1], [0, 0]], device=device)
    A = ops.sparse.coo(pairs[:, 0], pairs[:, 1], torch.tensor([1.0, 2, 3, 4], device=device), (4, 4))
    assert (A.indptr.tolist(), A.indices.tolist()) == ([0, 2, 2, 4, 4], [0, 3, 1, 1])
    assert A.values.tolist() == [4, 2, 1, 3]


def test_a_matrix_large_enough_for_several_threads(device):
    rows, columns = (torch.randint(size, (2_200_000,)) for size in (5000, 7000))
    A = ops.sparse.coo(
        rows.to(device), columns.to(device), torch.ones(len(rows), device=device), (5000, 7000)
    )
    assert torch.equal(A.indices.cpu().long(), (rows * 7000 + columns).sort().values % 7000)
    sums = ops.spmm(A.T, torch.ones(5000, 1, device=device))
    assert torch.equal(sums[:, 0].cpu().long(), columns.bincount(minlength=7000))


@pytest.mark.parametrize(
    ("indptr", "indices", "message"),
    [
        ([0, 1, 1, 3], [0, 1, 4], "row 2 has the column index 4, but the matrix has 4 columns"),
        ([0, 1, 2, 3], [0, -1, 1], "row 1 has the column index -1"),
        ([0, 1, 2, 3], [2**32, 0, 1], "row 0 has the column index 4294967296"),
        ([0, 2, 1, 3], [0, 1, 2], "indptr decreases at row 1, from 2 to 1"),
        ([1, 1, 2, 3], [0, 1, 2], "row 0 start at 1"),
        ([0, 1, 7, 3], [0, 1, 2], "row 1 end at 7, but indices has 3"),
        ([0, 1, 2, 2], [0, 1, 2], "last row end at 2, but indices has 3"),
        ([0, 1, 3], [0, 1, 2], "indptr has 3 elements, but 3 rows need 4"),
    ],
)
def test_bad_indices_are_named(device, indptr, indices, message):
    with pytest.raises(ValueError, match=message):
        csr(indptr, indices, [1, 2, 3], (3, 4), device)


def test_bad_arguments_are_named():
    A, x = ops.sparse.matrix(DENSE.to_sparse_csr()), torch.ones(4, 2)
    for error, message, call in [
        (ValueError, r"values has shape \[4\], but there are 5", lambda: A.with_values(torch.ones(4))),
        (TypeError, "values has dtype int64", lambda: A.with_values(torch.ones(5).long())),
        (
            TypeError,
            "indices has dtype float32",
            lambda: ops.sparse.csr(A.indptr, A.values, A.values, A.shape),
        ),
        (ValueError, "shape is", lambda: ops.sparse.csr(A.indptr, A.indices, A.values, (3, -4))),
        (ValueError, "has 2 columns", lambda: ops.sparse.csr(A.indptr, A.indices, A.values, (3, 2))),
        (ValueError, "entry 1 is in row 3", lambda: ops.sparse.coo(A.indices, A.indices, A.values, (3, 4))),
        (TypeError, "dense Tensor", lambda: ops.sparse.matrix(DENSE)),
        (TypeError, "A has type Tensor", lambda: ops.spmm(DENSE, x)),
        (ValueError, "x needs 4 rows", lambda: ops.spmm(A, x[:3])),
        (TypeError, "x has dtype float64, but A's values are float32", lambda: ops.spmm(A, x.double())),
        (ValueError, "reduce is 'prod'", lambda: ops.spmm(A, x, reduce="prod")),
        (ValueError, "out overlaps x", lambda: ops.spmm(A, x, out=x[:3])),
        (ValueError, r"x @ y has shape \[4, ?4\]", lambda: ops.sddmm(A, x, x.T)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_values_are_read_at_each_call_and_indices_only_once(device):
    indptr, indices = torch.tensor([0, 1, 2], device=device), torch.tensor([1, 0], device=device)
    values, x = torch.ones(2, device=device), torch.tensor([[1.0], [10]], device=device)
    A = ops.sparse.csr(indptr, indices, values, (2, 2))
    assert ops.spmm(A, x).tolist() == [[10], [1]]
    plans = ops._core.cached_plans()
    values *= 3
    indices += 1000
    assert ops.spmm(A, x).tolist() == [[30], [3]]
    assert ops.spmm(A.with_values(-values), x).tolist() == [[-30], [-3]]
    assert ops._core.cached_plans() == plans


def test_a_matrix_rebuilt_from_its_own_arrays_shares_the_pattern(device):
    A, dense = random_matrix(9, 7, 0.3, device)
    arrays, address = (A.indptr, A.indices, A.values, A.shape), A._prepared.address
    del A
    gc.collect()
    again = ops.sparse.csr(*arrays)
    assert again._prepared.address == address
    assert torch.equal(again.to_dense(), dense)


def test_equal_patterns_share_a_problem_and_others_do_not():
    def problem(indptr, indices):
        return ops.explain(ops.spmm, csr(indptr, indices, [1, 1], (2, 2)), torch.ones(2, 1)).problem

    assert problem([0, 1, 2], [0, 1]) == problem([0, 1, 2], [0, 1])
    others = [([0, 1, 2], [0, 1]), ([0, 1, 2], [1, 0]), ([0, 2, 2], [0, 1]), ([0, 0, 2], [0, 1])]
    assert len({problem(*each) for each in others}) == 4


def test_sddmm_shares_the_pattern_and_ignores_its_values(device):
    A, dense = random_matrix(12, 9, 0.3, device)
    x, y = torch.randn(12, 5, device=device), torch.randn(5, 9, device=device)
    result = ops.sddmm(A.with_values(torch.full_like(A.values, torch.nan)), x, y)
    assert result._prepared.address == A._prepared.address
    torch.testing.assert_close(result.to_dense(), (x @ y) * (dense != 0))


def test_moving_copying_and_pickling(device):
    A = ops.sparse.matrix(scipy.sparse.csr_array(DENSE.numpy()))
    for other in (A.to(device, torch.float64).to("cpu"), pickle.loads(pickle.dumps(A)), copy.deepcopy(A)):
        assert other.to_dense().tolist() == DENSE.tolist()
    own = A.with_values(ops.Tensor.from_dlpack(A.values)).to(device)
    assert torch.from_dlpack(own.T.to_dense()).tolist() == DENSE.T.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_reaches_only_the_rows_that_refer_to_it(device, dtype):
    dense = random_matrix(80, 64, 0.1, device)[1]
    dense[16:32, 16:48], dense[48:64, :16], dense[50, 0] = 1, 1, 0
    A = ops.sparse.matrix(dense.to_sparse_csr()).to(dtype=dtype)
    kernels = ["cpu", "cpu:partitions=2,widest=8", "cpu:width=16"]
    if device == "cuda":
        kernels = [
            "cuda.csr",
            "cuda.hyb:partitions=2,widest=8",
            "cuda.ell:width=16",
            "cuda.direct",
            "cuda.csr:piece=0",
        ]
        kernels += ["cuda.bsr"] if dtype == torch.bfloat16 else ["cusparse"]
    for column in (0, 17, 63):
        x = torch.ones(64, 32, device=device, dtype=dtype)
        x[column] = torch.nan
        for kernel in kernels:
            hit = ops.spmm(A, x, kernel=kernel).isnan()
            assert torch.equal(hit, (dense[:, column, None] != 0).expand_as(hit)), kernel


def test_the_decomposition_and_its_padding_are_shown(device):
    A = csr([0, 1, 4, 13], [0, 0, 1, 9, *range(9)], [1] * 13, (3, 10), device)
    kernel = f"{'cpu' if device == 'cpu' else 'cuda.hyb'}:partitions=2,widest=4"
    plan = ops.explain(ops.spmm, A, torch.ones(10, 4, device=device), kernel=kernel).plan
    assert plan.deterministic
    assert plan.notes == (
        "hyb with 2 column partition(s): 13 entries in 16 slots, 18.8% padding",
        "  2 rows of width 1: 2 entries, no padding",
        "  1 rows of width 2: 2 entries, no padding",
        "  3 rows of width 4: 9 entries in 12 slots, 25% padding",
        "a second pass combines 4 partial results into 2 rows",
    )


def test_threads_share_a_matrix(device):
    A, dense = random_matrix(300, 200, 0.1, device)
    x = ops.fill(torch.empty(200, 8, device=device), "small_integers")
    kernel, results = "cpu:partitions=4,widest=4" if device == "cpu" else "cuda.hyb", []
    threads = [
        threading.Thread(target=lambda: results.append(ops.spmm(A, x, kernel=kernel))) for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [torch.equal(result, dense @ x) for result in results] == [True] * 4


def test_tuning_stores_a_winner_for_the_pattern(device):
    A, dense = random_matrix(200, 100, 0.1, device)
    x = ops.fill(torch.empty(100, 16, device=device), "small_integers")
    with ops.tuning():
        assert torch.equal(ops.spmm(A, x), dense @ x)
    twin = random_matrix(200, 100, 0.1, device)[0]
    assert ops.explain(ops.spmm, twin, x).plan.why == "the stored winner"
    assert torch.equal(ops.spmm(twin, x), dense @ x)


@pytest.mark.gpu
def test_a_graph_needs_a_warm_up_and_then_follows_the_values():
    A, dense = random_matrix(50, 40, 0.2, "cuda")
    x, graph = ops.fill(torch.empty(40, 8, device="cuda"), "small_integers"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="once before capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ops.spmm(A, x + 1)
    ops.spmm(A, x)
    with torch.cuda.graph(graph):
        result = ops.spmm(A, x)
    with ops.tuning():  # which frees the formats of its losers, but not one that is in use
        ops.spmm(A, x)
    A.values.mul_(2)
    graph.replay()
    assert torch.equal(result, 2 * dense @ x)
