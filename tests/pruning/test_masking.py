"""An optimised model's masks hold however it is trained, copied, moved or saved."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.ao.pruning import FakeSparsity, WeightNormSparsifier
from torch.nn.utils import parametrize, prune

import opsmith as ops

IDS = torch.arange(12).view(2, 6) % 10


class Own(nn.Linear):
    pass


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.rnn = nn.Embedding(10, 8), nn.Conv1d(6, 6, 3, padding=1), nn.GRU(8, 8)
        self.attention, self.own, self.linear = nn.MultiheadAttention(8, 2), Own(8, 8), nn.Linear(8, 8)
        self.gate = nn.Parameter(torch.randn(8))

    def forward(self, ids):
        x = self.conv(self.embed(ids))
        x = self.attention(x, x, x)[0] + x
        return self.linear(self.own(x) * self.gate) + x @ self.linear.weight


def optimized(**options):
    torch.manual_seed(0)
    model = Mixed()
    masks = {name: torch.rand(x.shape) < 0.7 for name, x in model.named_parameters()}
    return ops.sparse.optimize(model, IDS, masks, tune=False, **options), masks


def plain(state, masks):
    model = Mixed().to(state["gate"])
    model.load_state_dict({name: x * masks[name].to(x.device) for name, x in state.items()})
    return model


def expect_masked(fast, masks, ids=IDS):
    result, state = fast(ids), fast.state_dict()
    assert state.keys() == masks.keys()
    assert not any(state[name].cpu()[~mask].any() for name, mask in masks.items())
    torch.testing.assert_close(result, plain(state, masks)(ids))


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy, reloaded])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.Muon])
def test_every_mask_survives_training(device, make, copied):
    fast, masks = optimized()
    fast, ids = copied(fast.to(device, torch.float64)), IDS.to(device)
    expected = plain(fast.state_dict(), masks)
    for model in (fast, expected):
        (model(ids).square().sum() + model(ids).sum()).backward()
    for name, x in fast.named_parameters():
        if not name.startswith("rnn."):
            torch.testing.assert_close(x.grad, expected.get_parameter(name).grad * masks[name].to(device))
    make([x for x in fast.parameters() if x.dim() == 2 or make is not torch.optim.Muon], 0.1).step()
    assert not any(x.cpu()[~masks[name]].any() for name, x in fast.named_parameters())
    expect_masked(fast, masks, ids)


@pytest.mark.parametrize("compiled", [False, True])
def test_every_mask_survives_an_average_with_a_dense_model(compiled):
    fast, masks = optimized()
    for x in fast.parameters():
        x.data.lerp_(torch.randn_like(x), 0.5)
    expected = plain(dict(fast.named_parameters()), masks)
    run = torch.compile(fast, backend="aot_eager", fullgraph=True) if compiled else fast
    torch.testing.assert_close(run(IDS), expected(IDS))
    expect_masked(fast, masks)


def test_a_recurrent_layer_which_keeps_a_list_of_its_weights():
    fast, masks = optimized()
    for x in fast.parameters():
        x.data.add_(1)
    expected, x = plain(dict(fast.named_parameters()), masks), torch.randn(3, 8)
    torch.testing.assert_close(fast.rnn(x), expected.rnn(x))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("assign", [False, True])
def test_every_mask_survives_loading_a_dense_state(frozen, assign):
    (fast, masks), state = optimized(frozen=frozen), Mixed().state_dict()
    expected = plain(state, masks)
    fast.load_state_dict(state, assign=assign)
    torch.testing.assert_close(fast(IDS), expected(IDS))
    expect_masked(fast, masks)


def test_lent_weights_are_masked_and_never_written():
    (fast, masks), lent = optimized(), dict(Mixed().named_parameters())
    before = copy.deepcopy(lent)
    torch.testing.assert_close(torch.func.functional_call(fast, lent, IDS), plain(lent, masks)(IDS))
    torch.testing.assert_close(lent, before)
    grads = torch.func.grad(lambda state: torch.func.functional_call(fast, state, IDS).sum())(lent)
    assert grads["conv.weight"].any() and not any(x[~masks[name]].any() for name, x in grads.items())
    expect_masked(fast, masks)


def test_a_file_holds_every_mask(tmp_path):
    fast, masks = optimized()
    ops.sparse.save_model(fast, tmp_path / "model.zip")
    loaded = ops.sparse.load_model(Mixed(), tmp_path / "model.zip")
    torch.testing.assert_close(loaded(IDS), fast(IDS))
    loaded(IDS).sum().backward()
    torch.optim.SGD(loaded.parameters(), 0.01).step()
    expect_masked(loaded, masks)


def test_sparse_gradients_and_parameters_that_are_unfrozen_later():
    model, mask = nn.Embedding(10, 8, sparse=True).requires_grad_(False), torch.rand(10, 8) < 0.5
    with torch.inference_mode():
        fast = ops.sparse.optimize(model, IDS, {"weight": mask}, tune=False)
    assert not fast.weight.requires_grad
    fast.requires_grad_()(IDS).sum().backward()
    assert torch.equal(fast.weight.grad.to_dense() != 0, mask)


def test_a_frozen_layer_has_no_dense_weight(device, tmp_path):
    (fast, masks), ids = optimized(frozen=True), IDS.to(device)
    assert fast.linear.pruned.is_frozen and "linear.weight" not in dict(fast.named_parameters())
    ops.sparse.save_model(fast, path := tmp_path / "model.zip")
    live = ops.sparse.load_model(fast, path)
    assert live.linear.weight.requires_grad and not live.linear.pruned.is_frozen
    weight = weakref.ref(live.linear.weight)
    again = ops.sparse.optimize(live, IDS, frozen=True, tune=False)
    del live
    gc.collect()
    assert weight() is None
    expected = fast(IDS)
    for each in (
        again,
        copy.deepcopy(fast),
        reloaded(fast),
        ops.sparse.load_model(Mixed(), path, frozen=True),
    ):
        assert each.to(device, torch.float64).linear.pruned.is_frozen
        expect_masked(each, masks, ids)
        torch.testing.assert_close(each(ids).to(expected), expected)
    torch.testing.assert_close(torch.compile(fast, backend="aot_eager", fullgraph=True)(IDS), expected)
    lent = Mixed().state_dict()
    torch.testing.assert_close(torch.func.functional_call(fast, lent, IDS), plain(lent, masks)(IDS))
    torch.testing.assert_close(fast(IDS), expected)


def tied():
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
    model[1].weight = model[0].weight
    return model


def test_a_mask_of_a_tied_parameter_holds_for_both_uses():
    fast = ops.sparse.optimize(tied(), IDS, {"1.weight": (mask := torch.rand(10, 8) < 0.5)}, tune=False)
    fast(IDS).square().sum().backward()
    torch.optim.SGD(fast.parameters(), 0.01).step()
    (model := tied()).load_state_dict(fast.state_dict())
    assert fast[0].weight is fast[1].weight and torch.equal(model[0].weight != 0, mask)
    torch.testing.assert_close(fast(IDS), model(IDS))


@pytest.mark.parametrize("pruned", [0, 1])
@pytest.mark.parametrize("frozen", [False, True])
def test_pytorchs_mask_on_one_use_leaves_the_other(pruned, frozen, tmp_path):
    prune.l1_unstructured((model := tied())[pruned], "weight", 0.5)
    fast = ops.sparse.optimize(model, IDS, frozen=frozen, tune=False)
    for each in () if frozen else (model, fast):
        each(IDS).square().mean().backward()
        torch.optim.SGD(each.parameters(), 0.01).step()
    fast.load_state_dict(copy.deepcopy(fast.state_dict()))
    ops.sparse.save_model(fast, tmp_path / "model.zip")
    loaded = ops.sparse.load_model(tied(), tmp_path / "model.zip")
    assert len([*loaded.parameters()]) == 1
    for each in (fast, loaded, ops.sparse.optimize(fast, IDS, tune=False)):
        torch.testing.assert_close(each(IDS), model(IDS))


def test_a_file_of_an_untied_model_unties_the_copy(tmp_path):
    (model := tied())[1].weight = nn.Parameter(torch.randn(10, 8))
    ops.sparse.save_model(model, tmp_path / "model.zip")
    torch.testing.assert_close(ops.sparse.load_model(tied(), tmp_path / "model.zip")(IDS), model(IDS))


def test_parametrisations_and_scaling_masks_stay_as_they_are():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(2, 8)
    model[0].weight.detach()[:, ::2] = 0
    parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    prune.identity(model[1], "weight").weight_mask.uniform_()
    fast = ops.sparse.optimize(model, x, tune=False)
    results = [(y := each(x), torch.autograd.grad(y.sum(), [*each.parameters()])) for each in (fast, model)]
    torch.testing.assert_close(*results)


def test_it_can_be_pruned_further():
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8)
    fast = ops.sparse.optimize(model, x, {"0.weight": torch.arange(64).view(8, 8) % 2}, tune=False)
    prune.l1_unstructured(fast[0], "weight", 0.75)
    again = ops.sparse.optimize(fast, x, tune=False)
    assert again[0].pruned.nnz == 16
    torch.testing.assert_close(again(x), fast(x))


STARTS = {
    "zeros": nn.init.zeros_,
    "identity": nn.init.eye_,
    "added rows": lambda weight: weight[5:].zero_(),
    "added columns": lambda weight: weight[:, 6:].zero_(),
    "a stray zero": lambda weight: weight[0, 0].zero_(),
}


@pytest.mark.parametrize("start", STARTS)
def test_zeros_that_an_initialiser_left_still_learn(start):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)), torch.randn(4, 16)
    STARTS[start](model[2].weight.detach())
    model[1].weight.detach()[::2] = model[2].bias.detach()[::2] = 0
    fast = ops.sparse.optimize(model, x, tune=False)
    for each in (fast, model):
        for _ in range(2):
            each(x).sin().sum().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(fast.state_dict(), model.state_dict())


def sinusoids(weight):
    angles = torch.arange(len(weight))[:, None] / 100 ** torch.linspace(0, 1, weight.shape[1] // 2)
    weight.copy_(torch.stack([angles.sin(), angles.cos()], -1).flatten(1))


def centre_tap(weight):
    weight[:, :, 0] = weight[:, :, 2] = 0


@pytest.mark.parametrize(
    ("make", "start", "example"),
    [
        (lambda: nn.Embedding(10, 8, padding_idx=0), lambda weight: weight[7:].zero_(), IDS),
        (lambda: nn.Embedding(10, 8), sinusoids, IDS),
        (lambda: nn.Conv3d(2, 4, 3), centre_tap, torch.ones(1, 2, 3, 3, 3)),
    ],
)
def test_zeros_of_new_tokens_formulas_and_inflated_filters_still_learn(make, start, example):
    start((model := make()).weight.detach())
    fast = ops.sparse.optimize(model, example, tune=False)
    torch.testing.assert_close(*(torch.autograd.grad(m(example).sum(), m.weight) for m in (fast, model)))


class ReadsData(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.b(self.a(x)) * self.a.weight.data.norm()


@pytest.mark.parametrize(
    ("make", "example"),
    [
        (lambda: nn.Sequential(nn.Embedding(10, 8, max_norm=1.0), nn.Linear(8, 8)), IDS),
        (lambda: nn.Sequential(ReadsData()), torch.ones(2, 8)),
    ],
)
def test_reads_that_a_trace_doesnt_see_get_the_masked_weight(make, example):
    torch.manual_seed(0)
    model = make()
    first, second = (name for name, x in model.named_parameters() if x.dim() == 2)
    masks = {
        first: torch.rand(model.get_parameter(first).shape) < 0.5,
        second: torch.arange(8).expand(8, 8) < 4,
    }
    fast = ops.sparse.optimize(model, example, masks, tune=False)
    for name, mask in masks.items():
        model.get_parameter(name).data *= mask
    torch.testing.assert_close(fast(example), model(example))


def linear():
    return nn.Sequential(nn.Linear(8, 8))


def test_a_parametrisation_added_later_acts_on_the_masked_weight(tmp_path):
    x, mask = torch.randn(2, 8), torch.rand(8, 8) < 0.5
    fast, fresh = ops.sparse.optimize(model := linear(), x, {"0.weight": mask}, tune=False), linear()
    model[0].weight.data *= mask
    for each in (fast, model, fresh):
        parametrize.register_parametrization(each[0], "weight", nn.Softplus())
    torch.testing.assert_close(fast(x), model(x))
    ops.sparse.save_model(fast, tmp_path / "model.zip")
    for each in (fast, ops.sparse.load_model(fresh, tmp_path / "model.zip"), ops.sparse.optimize(fast, x)):
        torch.testing.assert_close(each(x), model(x))
        each(x).sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
        assert torch.equal(each[0].parametrizations.weight.original != 0, mask)


def sparsify(model):
    sparsifier = WeightNormSparsifier(sparsity_level=0.75, sparse_block_shape=(1, 1), zeros_per_block=1)
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight"}])
    sparsifier.step()


@pytest.mark.parametrize("when", ["before", "after", "never"])
@pytest.mark.parametrize("pruner", [sparsify, lambda model: prune.l1_unstructured(model[0], "weight", 0.75)])
def test_pytorchs_masks_load_into_a_plain_model(pruner, when, tmp_path):
    model, x = linear(), torch.randn(2, 8)
    if when == "before":
        model = ops.sparse.optimize(model, x, {"0.weight": torch.arange(64).view(8, 8) % 2}, tune=False)
    if pruner is sparsify and when == "before":
        parametrize.register_parametrization(
            model[0], "weight", FakeSparsity(torch.arange(64).view(8, 8) % 4 == 1)
        )
    else:
        pruner(model)
    ops.sparse.save_model(ops.sparse.optimize(model, x) if when == "after" else model, tmp_path / "model.zip")
    loaded = ops.sparse.load_model(linear(), tmp_path / "model.zip")
    assert loaded[0].pruned.nnz == 16
    torch.testing.assert_close(loaded(x), model(x))


def test_an_optimiser_resumes_on_a_loaded_model(tmp_path):
    prune.l1_unstructured((model := linear())[0], "weight", 0.5)
    fast = ops.sparse.optimize(model, torch.ones(8), tune=False)
    ops.sparse.save_model(fast, tmp_path / "model.zip")
    loaded = ops.sparse.load_model(linear(), tmp_path / "model.zip")
    assert [*dict(loaded.named_parameters())] == [*dict(fast.named_parameters())]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_mask_follows_a_table_that_grows(frozen):
    mask = torch.rand(10, 8) < 0.5
    fast = ops.sparse.optimize(nn.Embedding(10, 8), IDS, {"weight": mask}, frozen=frozen, tune=False)
    fast.weight.data = torch.cat([fast.weight.data, torch.ones(2, 8)])
    fast(torch.arange(12)).sum().backward()
    assert torch.equal(fast.weight.grad != 0, torch.cat([mask, torch.ones(2, 8, dtype=torch.bool)]))
    fast.weight.data = torch.ones(13, 8)
    with pytest.raises(ValueError, match="resize the model before"):
        fast(IDS)


def test_a_frozen_layer_skips_any_zeros():
    model = nn.Linear(8, 8)
    model.weight.detach()[4:] = 0
    assert ops.sparse.optimize(model, torch.ones(8), frozen=True, tune=False).pruned.nnz == 32


def test_a_pointwise_convolution_runs_under_vmap():
    model, x = nn.Conv2d(4, 8, 1), torch.randn(2, 3, 2, 2, 4).movedim(-1, 2)
    prune.l1_unstructured(model, "weight", 0.6)
    torch.testing.assert_close(
        torch.vmap(ops.sparse.optimize(model, x[0], tune=False))(x), torch.vmap(model)(x)
    )
