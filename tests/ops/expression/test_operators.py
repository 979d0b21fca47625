"""A compiled expression as an operator: its results, its stages and the tools."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.nn import functional as F

import opsmith as ops

GAT = "S[i,j,h] = softmax(j, leaky_relu(U[i,h] + V[j,h], 0.2)) on A; Y[i,h,k] = S[i,j,h] * X[j,h,k]"
SPMM = "Y[i,k] = A[i,j] * X[j,k]"
N = 7


def attention(A, U, V, X):
    seen = (A != 0)[..., None]
    scores = F.leaky_relu(U[:, None] + V, 0.2).where(seen | ~seen.any(1, keepdim=True), -torch.inf)
    return torch.einsum("ijh,jhk->ihk", scores.softmax(1) * seen, X)


def largest(A, X):
    seen = (A != 0)[..., None]
    return (A[..., None] * X).where(seen, -torch.inf).amax(1).where(seen.any(1), 0)


#: The shapes of the operands, of which A, B and T are sparse, and the same in dense PyTorch.
EXPRESSIONS = {
    "y[i] = A[i,j] * x[j]": ({"A": (N, 9), "x": (9,)}, lambda A, x: A @ x),
    "Y[i,k] = max(j, A[i,j] * X[j,k])": ({"A": (N, 9), "X": (9, 8)}, largest),
    "S[i,j] = X[i,k] * Z[j,k] on A": (
        {"A": (N, 9), "X": (N, 8), "Z": (9, 8)},
        lambda A, X, Z: X @ Z.T * (A != 0),
    ),
    "E[i,j,k] = X[i,k] + X[j,k] on A": (
        {"A": (N, N), "X": (N, 4)},
        lambda A, X: (X[:, None] + X) * (A != 0)[..., None],
    ),
    "Y[i,o] = A[r,i,j] * X[j,k] * W[r,k,o]": (
        {"A": (3, N, 9), "X": (9, 8), "W": (3, 8, 4)},
        lambda A, X, W: torch.einsum("rij,jk,rko->io", A, X, W),
    ),
    "M[i,r] = T[i,j,k] * U[j,r] * C[k,r]": (
        {"T": (N, 5, 6), "U": (5, 4), "C": (6, 4)},
        lambda T, U, C: torch.einsum("ijk,jr,kr->ir", T, U, C),
    ),
    "C[i,j] = A[i,j] + B[i,j]": ({"A": (N, 9), "B": (N, 9)}, lambda A, B: A + B),
    "C[i,k] = A[i,j] * B[j,k]": ({"A": (N, 9), "B": (9, 5)}, lambda A, B: A @ B),
    "Y[i,o] = A[i,j] * X[j,k] * W[k,o]": ({"A": (N, 9), "X": (9, 8), "W": (8, 4)}, lambda A, X, W: A @ X @ W),
    "S[i,j] = softmax(j, sum(d, Q[i,d] * K[j,d]) + A[i,j]) on A; Y[i,k] = S[i,j] * K[j,k]": (
        {"A": (N, 9), "Q": (N, 4), "K": (9, 4)},
        lambda A, Q, K: ((Q @ K.T + A).where(A != 0, -1e9).softmax(1) * (A != 0)) @ K,
    ),
    GAT: ({"A": (N, 9), "U": (N, 2), "V": (9, 2), "X": (9, 2, 4)}, attention),
}


def drawn(shapes, device="cpu", dtype=torch.float64):
    """Gives dense leaves, and the operands that follow them. A sparse one's first slice is empty."""
    dense = {name: torch.randn(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    operands = dict(dense)
    for name, x in dense.items():
        if name in "ABT":
            x[torch.rand_like(x) < 0.6] = x[0] = 0
            places = x.nonzero().T
            values = x.requires_grad_()[tuple(places)]
            tensor = torch.sparse_coo_tensor(places, values, x.shape, check_invariants=True)
            operands[name] = ops.sparse.coo(*places, values, x.shape) if x.dim() == 2 else tensor
        x.requires_grad_()
    return dense, operands


def detached(shapes, device="cpu", dtype=torch.float32):
    with torch.no_grad():
        operands = drawn(shapes, device, dtype)[1]
    return {name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in operands.items()}


@pytest.mark.parametrize(("generates_all", "dtype"), [(False, torch.float32), (True, torch.float64)])
@pytest.mark.parametrize("text", EXPRESSIONS)
def test_results_and_gradients(device, text, generates_all, dtype):
    shapes, meaning = EXPRESSIONS[text]
    dense, operands = drawn(shapes, device, dtype)
    result = ops.sparse.compile(text, "csr" if generates_all else None)(**operands)
    assert isinstance(result, ops.sparse.Matrix) == (text[0] in "SEC" and ";" not in text)
    ours, theirs = result.to_dense(), meaning(**dense)
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(theirs)
    found, wanted = (
        torch.autograd.grad(y, list(dense.values()), weights, materialize_grads=True) for y in (ours, theirs)
    )
    masks = [x != 0 for x in dense.values()]
    torch.testing.assert_close(found, [x * mask for x, mask in zip(wanted, masks, strict=True)])


@pytest.mark.parametrize(
    ("text", "children"),
    [
        ("y[i] = A[i,j] * x[j]", ["spmm"]),
        ("S[i,j] = X[i,k] * Z[j,k] on A", ["sddmm"]),
        ("Y[i,o] = A[i,j] * X[j,k] * W[k,o]", ["spmm", "matmul"]),
        ("Y[i,o] = A[r,i,j] * X[j,k] * W[r,k,o]", ["matmul", "spmm"]),
    ],
)
def test_hand_written_kernels_serve_what_they_fit(device, text, children):
    plan = ops.explain(ops.sparse.compile(text), **detached(EXPRESSIONS[text][0], device)).plan
    assert [child.problem.partition("(")[0] for child in plan.children] == children


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(("entries", "child"), [(40, "grouped_matmul"), (2000, "matmul")])
def test_relations_multiply_first_only_if_they_have_many_entries(device, dtype, entries, child):
    A = torch.zeros(8, 30, 40, dtype=dtype, device=device)
    A.view(-1)[torch.randperm(A.numel())[:entries]] = 1
    X, W = (torch.randint(-1, 2, shape, device=device).to(dtype) for shape in ((40, 8), (8, 8, 16)))
    function, operands = ops.sparse.compile("Y[i,o] = A[r,i,j] * X[j,k] * W[r,k,o]"), {"X": X, "W": W}
    plan = ops.explain(function, A=A.to_sparse(), **operands).plan
    assert child in (each.problem.partition("(")[0] for each in plan.children)
    assert torch.equal(function(A=A.to_sparse(), **operands), torch.einsum("rij,jk,rko->io", A, X, W))


def test_graph_attention_is_one_pass_with_nothing_for_each_edge():
    function, operands = ops.sparse.compile(GAT), detached(EXPRESSIONS[GAT][0])
    assert ops.explain(function, **operands).plan.workspace_bytes == 0
    stages = [
        function.source(each, "cuda", **operands) for each in ("iteration", "formats", "loops", "source")
    ]
    assert stages[0].count("\n") == 1 and "online_softmax" in stages[0]
    assert "CSR" in stages[1] and "for each entry of A" in stages[2] and stages[3].count("__global__") == 1


@pytest.mark.parametrize("formats", ["csr", "csr:sorted=0", "ell", "hyb:partitions=3,widest=32", "bsr"])
@pytest.mark.parametrize("text", [GAT, "Y[i,k] = max(j, A[i,j] * X[j,k])"])
def test_long_rows_are_split_in_every_format(device, text, formats):
    shapes, meaning = EXPRESSIONS[text]
    dense, operands = drawn(
        {name: tuple(900 if n == 9 else n for n in each) for name, each in shapes.items()}, device
    )
    function = ops.sparse.compile(text, {"A": formats}, {"piece": 64})
    with torch.no_grad():
        torch.testing.assert_close(function(**operands), meaning(**dense))
        assert ops.explain(function, **operands).plan.workspace_bytes > 0


def test_a_long_dense_sum_is_split(device):
    x = torch.rand(70_001, 3, device=device)
    torch.testing.assert_close(
        ops.sparse.compile("y[k] = x[i,k] * x[i,k]")(x=x), (x.double() ** 2).sum(0).float()
    )


@pytest.mark.parametrize("example", ["sparse_format"], indirect=True)
def test_a_users_rule_composes(example):
    ops.load(example)
    band = ops.sparse.matrix((torch.ones(64, 64).triu(-1).tril(1) + torch.eye(64).flip(0)).to_sparse())
    function = ops.sparse.compile("Y[i,o] = A[i,j] * X[j,k] * W[k,o]", "cpu.diagonals")
    x, w = torch.randn(64, 4), torch.randn(4, 8)
    assert ops.explain(function, A=band, X=x, W=w).plan.children[0].kernel == "cpu.diagonals"
    torch.testing.assert_close(function(A=band, X=x, W=w), band.to_dense() @ x @ w)
    function = ops.sparse.compile("Y[i,o] = max(j, A[i,j] * sum(k, X[j,k] * W[k,o]))", "cpu.diagonals")
    with pytest.raises(ops.Unsupported, match="no part of it is a plain spmm"):
        function(A=band, X=x, W=w)


@pytest.mark.parametrize("formats", ["csr", "ell", "bsr"])
def test_an_absent_entry_never_meets_a_nan(device, formats):
    A = ops.sparse.matrix(torch.tensor([[0.0, 2, 0], [0, 0, 0], [3, 0, 1]], device=device).to_sparse())
    x = torch.tensor([torch.nan, 1, torch.inf], device=device)
    result = ops.sparse.compile("y[i] = A[i,j] * x[j] * sum(k, B[j,k])", formats)(A=A, B=A.T, x=x)
    assert result[:2].tolist() == [4, 0] and result[2].isnan()
    assert ops.sparse.compile("C[i,j] = A[i,j] * x[j] + B[i,j]")(A=A, B=A.T, x=x).to_dense()[1].tolist() == [
        2,
        0,
        0,
    ]


def test_duplicates_are_parallel_edges_unless_entries_are_searched(device):
    rows, columns, values = (torch.tensor(x, device=device) for x in ([0, 0, 0], [1, 0, 1], [1.0, 2, 4]))
    A = ops.sparse.csr(torch.tensor([0, 3, 3], device=device), columns, values, (2, 2))
    assert ops.sparse.compile("y[i] = mean(j, A[i,j])")(A=A).tolist() == [pytest.approx(7 / 3), 0]
    B = ops.sparse.coo(rows, columns, values, (2, 2))
    assert ops.sparse.compile("y[i] = (A[i,j] + B[i,j]) * A[i,j]")(A=A, B=B).tolist() == [58, 0]


@pytest.mark.parametrize("change", ["through its indices", "through sorted indices", "data", "in place"])
def test_a_coo_tensor_may_get_other_entries_between_calls(device, change):
    indices, x = torch.arange(4, device=device).repeat(2, 1), torch.randn(4, 3, device=device)
    A = torch.sparse_coo_tensor(
        indices, x.new_ones(4), check_invariants=True, is_coalesced="sorted" in change
    )
    A, function = A if "indices" in change else A.coalesce(), ops.sparse.compile(SPMM)
    assert torch.equal(function(A=A, X=x), x)
    if "indices" in change:
        indices[1] = indices[1].flip(0)
    elif change == "data":
        A.data = A.to_dense().flip(0).to_sparse()
    else:
        A.copy_(A.to_dense().flip(0).to_sparse())
    assert torch.equal(function(A=A, X=x), x.flip(0))


def test_a_coo_tensor_may_grow_between_calls(device):
    T, function = torch.ones(2, 2, 2, device=device).to_sparse(), ops.sparse.compile("y[i] = T[i,j,k] * v[k]")
    for size in (2, 3):
        T.sparse_resize_((2, 2, size), 3, 0)
        assert function(T=T, v=torch.ones(size, device=device)).tolist() == [4, 4]


def test_second_derivatives(device):
    _, operands = drawn({"A": (3, 4), "U": (3, 1), "V": (4, 1), "X": (4, 1, 2)}, device)
    function, A = ops.sparse.compile(GAT), operands.pop("A")
    assert torch.autograd.gradgradcheck(
        lambda U, V, X: function(A=A, U=U, V=V, X=X), tuple(operands.values()), fast_mode=True
    )


def test_numpy_scipy_and_out():
    A, x = scipy.sparse.random_array((5, 6), density=0.4, rng=0), np.arange(6.0)
    out = np.empty(10)[::2]
    assert ops.sparse.compile("y[i] = scale * A[i,j] * x[j]")(A=A, x=x[::-1], scale=3, out=out) is out
    np.testing.assert_allclose(out, 3 * A @ x[::-1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_takes_it_whole(device, dynamic):
    torch._dynamo.reset()
    function = ops.sparse.compile(GAT.replace("0.2", f"0.2{'0' * dynamic}"))
    dense, operands = drawn(EXPRESSIONS[GAT][0], device)
    A = operands.pop("A")
    A = A.with_values(A.values.detach())
    compiled = torch.compile(
        lambda **given: function(A=A, **given).sin(), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    ours, theirs = compiled(**operands), attention(**dense).sin()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), list(operands.values())) for y in (ours, theirs))
    )


@pytest.mark.parametrize("text", [GAT, "C[i,k] = A[i,j] * B[j,k]", "M[i,r] = T[i,j,k] * U[j,r] * C[k,r]"])
def test_check(device, text):
    function, operands = ops.sparse.compile(text), detached(EXPRESSIONS[text][0], device)
    given = ops.check(function, examples=[operands], explore=False)
    derived = ops.check(function, device=device, dtypes=[torch.bfloat16], explore=device == "cuda")
    for result in (given, derived):
        assert result.ok and any(each.gradients_checked for each in result.summaries), str(result)


def test_the_tools_need_to_know_what_is_sparse():
    with pytest.raises(ValueError, match="call it once, or give it arguments"):
        ops.check(ops.sparse.compile("never[i] = called[i]"))


def test_bench_and_tune(device):
    function, operands = ops.sparse.compile(SPMM), detached({"A": (200, 300), "X": (300, 16)}, device)
    (race,) = ops.bench(function, operands, rounds=3, tune=False).races
    assert race["torch"].seconds and race["untuned"].seconds
    with ops.tuning():
        function(**operands)
    assert "winner" in ops.explain(function, **operands).plan.why


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_inspect_compiles_the_cuda_without_a_gpu(dtype):
    text = "S[i,j,h] = softmax(j, sum(d, Q[i,h,d] * K[j,h,d])) on A; Y[i,h,k] = S[i,j,h] * X[j,h,k]"
    operands = detached({"A": (N, 9), "Q": (N, 2, 32), "K": (9, 2, 32), "X": (9, 2, 32)}, dtype=dtype)
    (kernel,) = ops.inspect(ops.sparse.compile(text), examples=[operands], arch="sm_80").kernels
    assert not kernel.findings


def test_it_is_copied_and_pickled_by_its_text():
    function = ops.sparse.compile(SPMM, "hyb", {"unroll": 2})
    operands = detached({"A": (N, 9), "X": (9, 4)})
    for other in (copy.deepcopy(function), pickle.loads(pickle.dumps(function))):
        assert other.source(**operands) == function.source(**operands)


def test_a_result_pattern_is_made_once_and_dies_with_its_operands():
    function, operands = ops.sparse.compile("C[i,j] = A[i,j] + B[i,j]"), detached({"A": (N, 9), "B": (N, 9)})
    structure = weakref.ref(function(**operands)._structure)
    assert function(**operands)._structure is structure()
    del operands["B"]
    gc.collect()
    assert structure() is None


@pytest.mark.timing
def test_compiling_is_quick_and_cached(device):
    script = f"""
import time, torch, opsmith
A = opsmith.sparse.matrix(torch.eye(4, device="{device}").to_sparse())
U, X = torch.ones(4, 3, device="{device}"), torch.ones(4, 3, 24, device="{device}")
opsmith.spmm(A, U)
start = time.perf_counter()
opsmith.sparse.compile({GAT.replace("0.2", "0.3")!r})(A=A, U=U, V=U, X=X)
print(time.perf_counter() - start)
"""
    first, cached = (float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(2))
    print(f"first {first:.3f} s, cached {cached * 1e3:.1f} ms")
    assert first < 1 and cached < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_cusparse_multiplies_two_sparse_matrices(dtype):
    function = ops.sparse.compile("C[i,k] = A[i,j] * B[j,k]")
    operands = detached({"A": (200, 300), "B": (300, 100)}, "cuda", dtype)
    assert "SpGEMM" in str(ops.explain(function, **operands))
    for _ in range(2):
        operands = {name: x.with_values(torch.randn_like(x.values)) for name, x in operands.items()}
        expected = operands["A"].to_dense().double() @ operands["B"].to_dense().double()
        torch.testing.assert_close(function(**operands).to_dense().double(), expected, rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_two_streams_multiply_the_same_two_patterns_at_once():
    function = ops.sparse.compile("C[i,k] = A[i,j] * B[j,k]")
    A, B = detached({"A": (900, 900), "B": (900, 900)}, "cuda", torch.float32).values()
    versions = [A.with_values(torch.randn_like(A.values)) for _ in range(2)]
    assert "SpGEMM" in str(ops.explain(function, A=A, B=B))
    expected = [function(A=each, B=B).values for each in versions]
    streams, results = [torch.cuda.Stream() for _ in versions], []
    torch.cuda.synchronize()
    for stream, each in zip(streams, versions, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # The host gets ahead, so that the streams overlap.
            results.append([function(A=each, B=B).values for _ in range(20)])
    torch.cuda.synchronize()
    for wanted, found in zip(expected, results, strict=True):
        torch.testing.assert_close(torch.stack(found), wanted.expand(20, -1), rtol=0, atol=1e-4)


def test_offsets_that_a_kernel_may_be_writing_are_read_after_the_wait():
    source = ops.sparse.compile(SPMM, "csr:sorted=0").source(
        "source", "cuda", **detached({"A": (N, 9), "X": (9, 4)})
    )
    assert source.index("pdl_wait") < source.index("piece_of_rows")


@pytest.mark.parametrize("scale", [1e5, np.float32(1e5), torch.tensor(1e5)], ids=type)
def test_a_scalar_keeps_its_precision(device, scale):
    x = torch.tensor([1e-3, 0], dtype=torch.float16, device=device, requires_grad=True)
    function = ops.sparse.compile("y[i] = c * x[i] * x[i]")
    scale = scale.to(device) if isinstance(scale, torch.Tensor) else scale
    for autocast in (False, not isinstance(scale, torch.Tensor)):
        with torch.autocast(device, torch.float16, enabled=autocast):
            y = function(c=scale, x=x)
        torch.testing.assert_close(y, (1e5 * x.double() ** 2).half())
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], (2e5 * x.double()).half())


def test_scalars_with_the_tools_and_the_compiler():
    function, x = ops.sparse.compile("y[i] = c * target[i]"), torch.ones(3, dtype=torch.bfloat16)
    compiled = torch.compile(lambda c: function(c=c, target=x), backend="aot_eager", fullgraph=True)
    assert [compiled(c)[0].item() for c in (2.0, 3.0, 4.0)] == [2, 3, 4]
    assert "double" in function.source(stage="source", c=2, target=x)
    assert (
        ops.check(function, examples=[{"c": 0.3, "target": x}], explore=False).summaries[0].dtype
        == "bfloat16"
    )
    assert function(c=0.1, target=np.ones(1))[0] == 0.1
    with pytest.raises(TypeError, match="by name: c, target"):
        function(2, x)
    with pytest.raises(TypeError, match="target has dtype int64"):
        function(c=2, target=x.long())


@pytest.mark.parametrize("reduction", ["sum", "max"])
def test_a_very_long_row_is_merged_in_two_rounds(device, reduction):
    function = ops.sparse.compile(f"Y[i,k] = {reduction}(j, A[i,j] * X[j,k])", "csr", {"piece": 64})
    dense = torch.randn(3, 2200, dtype=torch.float64, device=device)
    dense[1, 9:] = 0
    operands = {"A": ops.sparse.matrix(dense.to_sparse()), "X": torch.randn(2200, 8).to(dense)}
    assert "two more passes merge 70 partial results into 2 rows" in str(ops.explain(function, **operands))
    terms = (dense[..., None] * operands["X"]).where(dense[..., None] != 0, 0 if reduction == "sum" else -1e9)
    torch.testing.assert_close(function(**operands), terms.sum(1) if reduction == "sum" else terms.amax(1))
