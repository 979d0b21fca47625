"""`moe` against a loop over its experts, and what its spec doesn't cover."""

import pytest
import torch
from torch.nn import functional as F

import opsmith as ops


def arguments_on(device, dtype=torch.float32, tokens=33, hidden=64, inner=32, experts=6):
    shapes = (tokens, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner), (tokens, 3)
    x, gate_up, down, weights = (torch.randn(shape, device=device).div(4).to(dtype) for shape in shapes)
    return [x, gate_up, down, torch.randint(-1, experts + 1, (tokens, 3), device=device), weights]


def by_loop(x, gate_up, down, ids, weights):
    total = torch.zeros_like(x)
    for expert in range(len(down)):
        gate, up = (x @ gate_up[expert].T).chunk(2, 1)
        total = (
            total + (weights * (ids == expert)).sum(1, keepdim=True) * (F.silu(gate) * up) @ down[expert].T
        )
    return total


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_it_is_the_sum_over_experts_with_its_gradients(device, backend):
    torch._dynamo.reset()
    layer = torch.compile(ops.moe, backend=backend, fullgraph=True, dynamic=True) if backend else ops.moe
    arguments = arguments_on(device)
    leaves = [each.requires_grad_() for each in arguments if each.is_floating_point()]
    ours, again, theirs = (
        [y := function(*arguments), *torch.autograd.grad(y.square().sum(), leaves)]
        for function in (layer, layer, by_loop)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert all(map(torch.equal, ours, again))


def test_it_has_second_derivatives():
    x, *others = arguments_on("cpu", torch.float64, tokens=3, hidden=4, inner=2)
    assert torch.autograd.gradgradcheck(lambda x: ops.moe(x, *others), [x.requires_grad_()])


def test_quantised_weights_stand_for_their_values(device):
    x, gate_up, down, *routing = arguments_on(device)
    packed = ops.quantize(gate_up, "int4", block=(1, 32)), ops.quantize(down, "int8", block=(1, None))
    results = (
        ops.moe(x.requires_grad_(), *packed, *routing),
        by_loop(x, *(w.to_dense() for w in packed), *routing),
    )
    ours, theirs = ([y, *torch.autograd.grad(y.sum(), x)] for y in results)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_nan_reaches_only_the_tokens_that_meet_it(device):
    x, gate_up, down, ids, weights = arguments_on(device, torch.bfloat16)
    ids[0], ids[1] = 0, -1
    x[:2, 0] = gate_up[2, 0, 0] = weights[1, 0] = torch.nan
    spoilt = (ids == 2).any(1)
    spoilt[0] = True
    assert torch.equal(ops.moe(x, gate_up, down, ids, weights).isnan().any(1), spoilt)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (1, lambda w: w[:, :-2], r"\[6,62,64\].*must have shape \[6,64,64\]"),
        (2, lambda w: w[0], "a matrix for each expert"),
        (2, lambda w: ops.quantize(w[:, :-1], "int4"), r"\[6, 63, 32\]"),
        (3, lambda ids: ids[1:], "each of 33 tokens"),
        (3, lambda ids: ids.float(), "int32 or int64"),
        (4, lambda weights: weights[:, 1:], r"\[33,2\], but expert_ids has shape \[33,3\]"),
    ],
)
def test_bad_arguments_are_named(place, change, message):
    arguments = arguments_on("cpu")
    arguments[place] = change(arguments[place])
    with pytest.raises((ValueError, TypeError), match=message):
        ops.moe(*arguments)


@pytest.mark.gpu
def test_a_graph_follows_its_routing():
    ops.moe(*(arguments := arguments_on("cuda", torch.bfloat16)))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = ops.moe(*arguments)
    arguments[3].random_(-2, 8)
    graph.replay()
    assert torch.equal(result, ops.moe(*arguments))


def test_it_trains_under_use(device):
    x, *others = arguments_on(device)
    x = x.detach().requires_grad_()
    with ops.use():
        (used,) = torch.autograd.grad(ops.moe(x, *others).sum(), x)
    assert torch.equal(used, torch.autograd.grad(ops.moe(x, *others).sum(), x)[0])
