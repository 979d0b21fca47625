"""Softmax and attention over a sparse matrix. tests/ops/test_kernels.py checks each kernel's values."""

import numpy
import pytest
import torch
from torch.nn import functional

import opsmith as ops

ALLOWED = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 0, 0, 0], [1, 1, 1, 1, 1]], dtype=torch.bool)


def mask_on(device):
    return ops.sparse.matrix(ALLOWED.to(device).to_sparse())


def heads(device, dtype=torch.float64):
    shapes = (2, 2, 4, 8), (2, 2, 5, 8), (2, 2, 5, 16)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def test_softmax_keeps_the_pattern_and_gives_zeros_for_a_masked_row(device):
    values = torch.tensor([1000.0, -torch.inf, 1000, -torch.inf, 0, 0, 0, 0, 0], device=device)
    A = mask_on(device).with_values(values)
    result = ops.sparse.softmax(A)
    assert torch.equal(result.indices, A.indices)
    torch.testing.assert_close(result.values.cpu(), torch.tensor([0.5, 0, 0.5, 0, *[0.2] * 5]))


def test_a_long_row_of_repeated_weights_is_summed_accurately(device):
    scores = torch.arange(50_000.0, device=device) % 2
    row = ops.sparse.matrix(torch.ones(1, len(scores), device=device).to_sparse()).with_values(scores)
    truth = scores.double().softmax(0).float()
    torch.testing.assert_close(ops.sparse.softmax(row).values, truth, rtol=1e-6, atol=0)
    keys, first = scores.view(1, 1, -1, 1), torch.zeros(1, 1, len(scores), 1, device=device)
    first[0, 0, 0] = 1
    weight = ops.sparse.attention(keys[:, :, 1:2], keys, first, row)
    torch.testing.assert_close(weight.flatten(), truth[:1], rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_attention_is_pytorchs_and_a_query_without_keys_gives_zeros(device, dtype):
    inputs = heads(device, dtype)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    ours = ops.sparse.attention(*inputs, mask_on(device), scale=0.3)
    theirs = functional.scaled_dot_product_attention(*wide, ALLOWED.to(device), scale=0.3)
    assert not ours[:, :, 1].any()
    bound = {"rtol": 0.02, "atol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(ours.double(), theirs, **bound)
    for got, wanted in zip(
        torch.autograd.grad(ours.sum(), inputs), torch.autograd.grad(theirs.sum(), wide), strict=True
    ):
        torch.testing.assert_close(got.double(), wanted, **bound)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cute", "cute.ampere"])
def test_a_small_weight_keeps_its_bits_in_float16(kernel):
    q, k, v = (torch.zeros(1, 1, 64, 64, dtype=torch.float16, device="cuda") for _ in range(3))
    q[..., 0], k[..., 1:, 0], v[..., 1:, :] = (
        1,
        -16,
        1000,
    )  # e to the -16 is under two of float16's least steps
    mask = ops.sparse.matrix(torch.ones(64, 64, device="cuda").to_sparse())
    wanted = functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=1)
    ours = ops.sparse.attention(q, k, v, mask, scale=1, kernel=kernel)
    torch.testing.assert_close(ours.double(), wanted, rtol=2**-10, atol=0)


def row_by_row(q, k, v, allowed):
    """The definition, which reads only the keys and values that each query sees."""
    rows = [
        (q[..., i, None, :] @ k[..., seen, :].mT).softmax(-1) @ v[..., seen, :]
        for i, seen in enumerate(allowed)
    ]
    return torch.cat(rows, -2)


@pytest.mark.parametrize("kernel", ["default", "cuda.direct", "cute.ampere"])
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -torch.inf])
def test_what_isnt_finite_reaches_the_queries_that_read_it(device, kernel, special):
    if device == "cpu" and kernel != "default":
        pytest.skip("it is a GPU's kernel")
    mask, options = mask_on(device), {"scale": 1, "kernel": None if kernel == "default" else kernel}
    # Key 0 comes first in its rows, and key 1 is the only one that query 2 sees.
    for operand, row in ((0, 1), (0, 3), (1, 0), (1, 1), (1, 4), (2, 2)):
        inputs = [(torch.rand(1, 1, length, 8) + 0.5).bfloat16() for length in (4, 5, 5)]
        inputs[operand][0, 0, row, 3] = special
        wide = [x.double().requires_grad_() for x in inputs]
        inputs = [x.to(device).requires_grad_() for x in inputs]
        ours, theirs = ops.sparse.attention(*inputs, mask, **options), row_by_row(*wide, ALLOWED)
        assert not ours[0, 0, 1].any()
        # Tiles may pass a masked-out value on, as a dense product does.
        rows = (
            ALLOWED[:, row] if operand == 2 and device == "cuda" and kernel != "cuda.direct" else slice(None)
        )
        bound = {"rtol": 0.02, "atol": 0.02, "equal_nan": True}
        torch.testing.assert_close(ours.double().cpu()[0, 0, rows], theirs[0, 0, rows], **bound)
        if device == "cuda":  # Its backward pass multiplies whole tiles, whatever the forward's kernel.
            continue
        gradients = torch.autograd.grad(ours.sum(), inputs), torch.autograd.grad(theirs.sum(), wide)
        for got, wanted in zip(*gradients, strict=True):
            torch.testing.assert_close(got.double().cpu(), wanted, **bound)


@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_score_that_isnt_finite_spoils_just_its_row(device, special):
    values = torch.tensor([-torch.inf, special, -torch.inf, 0, 0, 0, 0, 0, 0], device=device).requires_grad_()
    weights = ops.sparse.softmax(mask_on(device).with_values(values)).values
    for result in (weights, *torch.autograd.grad(weights.sum(), values)):
        assert result.isnan().tolist() == [True] * 3 + [False] * 6


def test_attention_is_the_three_products_in_one(device):
    indptr, indices = (torch.tensor(x, device=device) for x in ([0, 3, 3, 4, 6], [2, 0, 2, 1, 4, 3]))
    mask = ops.sparse.csr(indptr, indices, torch.zeros(6, device=device), (4, 5))
    q, k, v = (x[:1, :1] for x in heads(device))
    weights = ops.sparse.softmax(ops.sddmm(mask, q[0, 0], k[0, 0].T))
    torch.testing.assert_close(ops.sparse.attention(q, k, v, mask, scale=1)[0, 0], ops.spmm(weights, v[0, 0]))


def test_gradcheck(device):
    mask = mask_on(device)
    values = torch.randn(mask.nnz, dtype=torch.float64, device=device, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: ops.sparse.softmax(mask.with_values(x)).values, [values], fast_mode=True)
        assert check(lambda *x: ops.sparse.attention(*x, mask), heads(device), fast_mode=True)


def test_opcheck(device):
    mask = mask_on(device)
    pattern, checks = (mask.indptr, mask.indices, 5), torch.library.opcheck
    checks(torch.ops.opsmith.sparse_softmax.default, (*pattern, mask.values.requires_grad_()))
    one_head = [x[:1, :1].detach().requires_grad_() for x in heads(device)]
    checks(torch.ops.opsmith.sparse_attention.default, (*one_head, *pattern))


def test_they_compile_into_one_graph(device):
    def both(mask, q, k, v):
        return ops.sparse.attention(q, k, v, mask), ops.sparse.softmax(mask).values

    arguments = mask_on(device), *heads(device)
    torch.testing.assert_close(
        torch.compile(both, backend="eager", fullgraph=True)(*arguments), both(*arguments)
    )


def test_numpy_arrays():
    mask = ops.sparse.csr(numpy.array([0, 1, 1]), numpy.array([1]), numpy.ones(1), (2, 2))
    x = numpy.arange(4.0).reshape(1, 1, 2, 2)
    assert ops.sparse.attention(x, x, x, mask).tolist() == [[[[2, 3], [0, 0]]]]
    assert ops.explain(ops.sparse.attention, x, x, x, mask).plan.kernel == "cpu"


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(4, 8)}, ValueError, r"q has shape \[4,8\], but must be \[batch, heads"),
        ({"q": torch.ones(1, 1, 3, 8)}, ValueError, r"mask has shape \[4,5\], but there are 3 queries"),
        ({"k": torch.ones(1, 2, 5, 8)}, ValueError, "1 heads, which isn't a positive multiple of the 2"),
        ({"k": torch.ones(1, 1, 5, 7)}, ValueError, "last dimensions must be equal"),
        ({"v": torch.ones(1, 1, 6, 8)}, ValueError, "lengths must be equal"),
        ({"v": torch.ones(1, 1, 5, 8).half()}, TypeError, "v has dtype float16, but q has dtype float32"),
        ({"mask": ALLOWED}, TypeError, "mask has type .*Tensor, but must be a prepared argument"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    keys = torch.ones(1, 1, 5, 8)
    with pytest.raises(error, match=message):
        ops.sparse.attention(
            **{"q": torch.ones(1, 1, 4, 8), "k": keys, "v": keys, "mask": mask_on("cpu")} | change
        )
