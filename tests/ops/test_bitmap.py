"""A frozen unstructured weight, which is held as a bitmap and its kept values."""

import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opsmith as ops
from opsmith.sparse import _masks


def frozen(mask, device, dtype=torch.bfloat16):
    weight = (torch.randint(-2, 3, mask.shape) * mask).to(device, dtype)
    return ops.sparse.pruned(weight, mask).frozen(), weight


def integers(*shape, device):
    """Their products are exact."""
    return torch.randint(-1, 2, shape, device=device).bfloat16()


@pytest.mark.parametrize(
    ("mask", "dtype", "is_bitmap"),
    [
        (lambda: torch.rand(128, 512) < 0.5, torch.bfloat16, True),
        (lambda: torch.rand(100, 777) < 0.1, torch.float16, True),
        (lambda: torch.rand(128, 512) < 0.5, torch.float32, False),
        (lambda: torch.rand(128, 512) < 0.01, torch.bfloat16, False),
        (lambda: _masks.blocks(128, 512, 32, 0.7, 0.01), torch.bfloat16, False),
        (lambda: _masks.two_four(128, 512), torch.bfloat16, False),
        (lambda: (torch.rand(128, 512) < 0.5) & (torch.rand(128, 1) < 0.5), torch.bfloat16, False),
    ],
)
def test_only_an_unstructured_half_precision_weight_is_a_bitmap(device, mask, dtype, is_bitmap):
    W, weight = frozen(mask(), device, dtype)
    assert ("sparse_linear runs" not in W.plan(weight[:1])) == is_bitmap
    assert torch.equal(W.to_dense(), weight)


@pytest.mark.parametrize("rows", [(), (1,), (2, 8), (200,)])
def test_results_and_gradients(device, rows):
    W, weight = frozen(torch.rand(70, 600) < 0.3, device)
    x, bias = (integers(*shape, device=device).requires_grad_() for shape in ((*rows, 600), (70,)))
    ours, theirs = ops.sparse.linear(x, W, bias, activation="relu"), F.linear(x, weight, bias).relu()
    assert torch.equal(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (ours, theirs)))


def test_it_is_moved_pickled_compiled_and_run_on_a_named_kernel(device):
    W, weight = frozen(torch.rand(70, 600) < 0.3, device)
    x = integers(4, 600, device=device)
    compiled = torch.compile(lambda x: ops.sparse.linear(x, W), backend="aot_eager", fullgraph=True)
    for result in (
        compiled(x),
        torch.vmap(lambda row: ops.sparse.linear(row, W))(x),
        ops.sparse.linear(x, pickle.loads(pickle.dumps(W))),
        ops.sparse.linear(x.cpu().double(), W.to("cpu", torch.float64)).to(x),
        ops.sparse.linear(x, W, kernel=f"{device}.bitmap"),
    ):
        assert torch.equal(result, F.linear(x, weight))


def test_a_frozen_model_takes_under_half_the_memory(device):
    size = 4096 if device == "cuda" else 512
    model = nn.Sequential(nn.Linear(size, size, bias=False)).to(device, torch.bfloat16)
    model[0].weight.data *= torch.rand(size, size, device=device) < 0.3
    x = integers(1, size, device=device)
    fast = ops.sparse.optimize(model, x, frozen=True)
    (layer,) = ops.sparse.summary(fast).layers
    assert layer.nbytes < 0.4 * layer.dense_nbytes
    torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
def test_decoding_reads_the_bitmap_without_tuning():
    W, _ = frozen(torch.rand(8192, 4096) < 0.3, "cuda")
    assert "sparse (chosen)" in W.plan(integers(1, 4096, device="cuda"))
