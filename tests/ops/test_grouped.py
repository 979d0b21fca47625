"""What the spec of `grouped_matmul` doesn't cover: PyTorch's own operator, errors, graphs and compiling."""

import numpy as np
import pytest
import torch

import opsmith as ops


def ends(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def integers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).bfloat16()


@pytest.mark.parametrize("shapes", [((48, 16), (3, 16, 24)), ((16, 48), (48, 24))], ids=["rows", "terms"])
def test_it_is_pytorchs_operator_with_its_gradients(device, shapes):
    a, b = (integers(*shape, device=device).requires_grad_() for shape in shapes)
    offsets = ends(8, 32, 48, device=device)
    ours, theirs = ops.grouped_matmul(a, b, offsets), torch._grouped_mm(a, b, offsets)
    grad = integers(*ours.shape, device=device)
    assert torch.equal(ours, theirs)
    assert all(map(torch.equal, *(torch.autograd.grad(each, (a, b), grad) for each in (ours, theirs))))


def test_an_end_is_at_least_the_last_and_at_most_the_size():
    a, b = np.ones((6, 1), np.float32), np.arange(1, 5, dtype=np.float32).reshape(4, 1, 1)
    for offsets, expected in (([2, 1, -5, 99], [1, 1, 4, 4, 4, 4]), ([0, 3, 3, 4], [2, 2, 2, 4, 0, 0])):
        assert ops.grouped_matmul(a, b, np.array(offsets, np.int32)).ravel().tolist() == expected
    assert ops.grouped_matmul(a.T, a, np.array([2, 1, 5, 99], np.int32)).ravel().tolist() == [2, 0, 3, 1]


def test_a_nan_stays_in_its_group(device):
    a, offsets = integers(200, 64, device=device), ends(70, 71, 200, device=device)
    a[70] = torch.nan
    assert ops.grouped_matmul(a.T, a, offsets).isnan().flatten(1).any(1).tolist() == [False, True, False]
    rows = ops.grouped_matmul(a, integers(3, 64, 64, device=device), offsets).isnan().any(1)
    assert rows.nonzero().tolist() == [[70]]


@pytest.mark.parametrize(
    ("b", "offsets", "error", "message"),
    [
        (integers(3, 8, 4), ends(2, 6), ValueError, "b has 3 matrices, but offsets has 2 ends"),
        (integers(2, 7, 4), ends(2, 6), ValueError, "8 and 7, must be equal"),
        (integers(2, 8, 4), ends(2, 6).long(), TypeError, "offsets has dtype int64"),
        (integers(2, 8, 4).float(), ends(2, 6), TypeError, "b has dtype float32"),
        (integers(8), ends(2, 6), ValueError, "b two or three"),
    ],
)
def test_bad_arguments_are_named(b, offsets, error, message):
    with pytest.raises(error, match=message):
        ops.grouped_matmul(integers(6, 8), b, offsets)


def test_it_compiles_for_any_number_of_rows():
    compiled = torch.compile(ops.grouped_matmul, backend="aot_eager", fullgraph=True, dynamic=True)
    b = integers(2, 8, 4).requires_grad_()
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (11, 13):
            arguments = integers(rows, 8), b, ends(3, rows)
            gradients = (
                torch.autograd.grad(f(*arguments).sum(), b)[0] for f in (compiled, ops.grouped_matmul)
            )
            assert torch.equal(*gradients)


@pytest.mark.gpu
def test_a_graph_follows_its_offsets():
    a, b = integers(300, 64, device="cuda"), integers(3, 64, 64, device="cuda")
    ops.grouped_matmul(a, b, offsets := ends(100, 200, 300, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ops.grouped_matmul(a, b, offsets)
    offsets.copy_(ends(1, 1, 130))
    graph.replay()
    assert torch.equal(result, torch.cat([a[:1] @ b[0], a[1:130] @ b[2], torch.zeros_like(a[130:])]))


def test_lists_give_a_list_of_products_with_their_gradients(device):
    a = [integers(*shape, device=device).requires_grad_() for shape in ((3, 8), (0, 4), (17, 5))]
    b = [integers(each.shape[1], 7, device=device) for each in a]
    results = ops.grouped_matmul(a, b)
    assert all(torch.equal(result, x @ y) for result, x, y in zip(results, a, b, strict=True))
    assert torch.equal(torch.autograd.grad(results[2].sum(), a[2])[0], b[2].sum(1).expand(17, 5))
    scales = [torch.tensor(2.0, device=device)] * 3
    a, b = ([each.detach().to(torch.float8_e4m3fn) for each in side] for side in (a, b))
    assert torch.equal(ops.grouped_matmul(a, b, scale_a=scales, scale_b=scales)[0], 4 * results[0])
    with pytest.raises(ValueError, match="b has 2 items, but a has 3"):
        ops.grouped_matmul(a, b[:2])


@pytest.mark.parametrize(
    ("of_a", "of_b", "message"),
    [
        ((6, 3), (2, 2, 2), r"\[6,3\].*\[6,2\] for blocks"),
        ((6,), (2, 9), r"\[2,9\].*\[2,130\], or \[2,2,2\]"),
    ],
)
def test_wrong_scales_are_named_with_the_numbers(of_a, of_b, message):
    a, b = (integers(*shape).to(torch.float8_e4m3fn) for shape in ((6, 256), (2, 256, 130)))
    with pytest.raises(ValueError, match=message):
        ops.grouped_matmul(a, b, ends(2, 6), scale_a=torch.ones(of_a), scale_b=torch.ones(of_b))
