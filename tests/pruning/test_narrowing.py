"""Dead channels leave the activations and the weights, and no caller can tell."""

import copy
import io
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opsmith as ops

IMAGES = torch.linspace(0, 99, 2 * 3 * 9 * 10, dtype=torch.float64).sin().view(2, 3, 9, 10)
EXAMPLE = IMAGES[:1, :, :6, :6]


def flops(model, *inputs):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(*inputs)
    return counter.get_total_flops()


def trained(model):
    for name, x in model.state_dict().items():
        if x.dim() == 1:
            x.copy_(torch.rand_like(x) + 0.5 if name.endswith(("var", "weight")) else torch.randn_like(x))
    return model.double().eval()


def cut(layer, *names, axis=0):
    """Prunes every other channel."""
    for name in names:
        mask = torch.ones_like(getattr(layer, name))
        mask.transpose(0, axis)[1::2] = 0
        prune.custom_from_mask(layer, name, mask)


class Block(nn.Module):
    def __init__(self, width, skips=True):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.skips = skips

    def forward(self, x):
        y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        if self.skips:
            y += x
        return F.relu(y)


class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2, 1)
        )
        self.blocks, self.head = nn.Sequential(Block(width), Block(width)), nn.Linear(width, 5)

    def features(self, x):
        return self.blocks(self.stem(x))

    def forward(self, x):
        return self.head(torch.flatten(F.adaptive_avg_pool2d(self.features(x), 1), 1))


def slimmed():
    """As network slimming prunes: the scales and shifts of the norms."""
    model = trained(Net())
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            cut(layer, "weight", "bias")
    return model


def without_filters():
    """The norms turn the empty channels into constants."""
    model = trained(Net())
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            cut(layer, "weight")
    model.blocks[0].norm1.bias.data[1::2] += 4  # so that these pass the ReLU
    return model


def optimized(model, frozen, example=EXAMPLE):
    return ops.sparse.optimize(model, example, frozen=frozen, tune=False)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_residual_network_does_the_work_of_one_built_narrow(device, frozen):
    model, images = slimmed().to(device), IMAGES.to(device)
    fast = optimized(model, frozen, EXAMPLE.to(device))
    assert flops(fast, images) == flops(Net(4).to(images), images)
    torch.testing.assert_close(fast(images), model(images))
    with torch.no_grad():
        torch.testing.assert_close(
            torch.compile(fast, backend="aot_eager", fullgraph=True)(images), model(images)
        )


def test_scales_that_are_zero_count_only_when_frozen():
    model = trained(Net())
    for norm in (x for x in model.modules() if isinstance(x, nn.BatchNorm2d)):
        norm.weight.data[1::2] = norm.bias.data[1::2] = 0
    fast = optimized(model, True)
    assert flops(optimized(model, False), IMAGES) == flops(model, IMAGES)
    assert flops(fast, IMAGES) == flops(Net(4).double(), IMAGES)
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))


def test_the_compiled_graph_has_only_narrow_dense_operators():
    graphs = []
    fast = optimized(slimmed(), True)
    torch.compile(fast, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(IMAGES)
    values = [node.meta.get("example_value") for node in graphs[0].graph.nodes]
    assert not any(8 in x.shape[:2] for x in values if isinstance(x, torch.Tensor))
    assert not any(word in graphs[0].code for word in ("opsmith", "index", "scatter"))


@pytest.mark.parametrize("make", [slimmed, without_filters])
@pytest.mark.parametrize("frozen", [False, True])
def test_other_ways_in_get_every_channel(make, frozen):
    model, inner = make(), torch.randn(2, 8, 5, 5, dtype=torch.float64)
    fast, seen = optimized(model, frozen), []
    torch.testing.assert_close(fast.features(IMAGES), model.features(IMAGES))
    torch.testing.assert_close(fast.blocks[1](inner), model.blocks[1](inner))
    torch.testing.assert_close(fast.blocks[:1](inner), model.blocks[:1](inner))
    for each in (fast, model):
        each.blocks[0].skips = False
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))
    for each in (fast, model):
        each.blocks[0].skips = True
        hook = each.blocks[0].register_forward_hook(lambda _module, _args, y: seen.append(y))
        each(IMAGES)
        hook.remove()
    torch.testing.assert_close(*seen)
    fast.head = model.head = nn.Linear(8, 2).double()
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))


@pytest.mark.parametrize("make", [slimmed, without_filters])
def test_training_learns_what_the_masked_model_does(make):
    model = make()
    fast = optimized(model, False)
    for each in (fast, model):
        optimizer = torch.optim.AdamW(each.train().parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            each(IMAGES).sin().sum().backward()
            optimizer.step()
    assert make is without_filters or flops(copy.deepcopy(fast), IMAGES) == flops(Net(4).double(), IMAGES)
    for training in (True, False):
        torch.testing.assert_close(fast.train(training)(IMAGES), model.train(training)(IMAGES))
    torch.testing.assert_close(fast.features(IMAGES), model.features(IMAGES))


def test_a_frozen_norm_goes_on_updating_its_statistics():
    model = slimmed()
    fast = optimized(model, True)
    torch.testing.assert_close(fast.train()(IMAGES), model.train()(IMAGES))
    torch.testing.assert_close(fast.eval()(IMAGES), model.eval()(IMAGES))


def test_constants_move_to_the_next_layer_only_when_frozen(device, tmp_path):
    model, images = without_filters().to(device), IMAGES.to(device)
    fast = optimized(model, True, EXAMPLE.to(device))
    torch.testing.assert_close(fast(images), model(images))
    assert flops(fast, images) < 0.4 * flops(model, images)
    assert flops(optimized(model, False, images), images) > 0.9 * flops(model, images)
    assert torch.equal(fast.blocks[0].conv2.weight, model.blocks[0].conv2.weight)
    (plain := Net().to(images).eval()).load_state_dict(fast.state_dict())
    torch.testing.assert_close(plain(images), model(images))
    ops.sparse.save_model(fast, tmp_path / "model.zip")
    for frozen in (False, True):
        loaded = ops.sparse.load_model(plain, tmp_path / "model.zip", frozen=frozen)
        torch.testing.assert_close(loaded(images), model(images))
    assert flops(loaded, images) == flops(fast, images)
    for training in (True, False):
        torch.testing.assert_close(fast.train(training)(images), model.train(training)(images))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolution_adds_its_constants_in_its_own_kernel(device, memory_format, monkeypatch):
    monkeypatch.setattr("opsmith._pruning.convolutions.FUSING_DEVICES", (torch.device(device).type,))
    model = without_filters().to(device, memory_format=memory_format)
    images = IMAGES.to(device, memory_format=memory_format, copy=True).requires_grad_()
    fast = optimized(model, True, EXAMPLE.to(device))
    with FlopCounterMode(display=False) as counter:
        result = fast(images)
    assert torch.ops.opsmith.conv in counter.get_flop_counts()["Global"]
    torch.testing.assert_close(result, expected := model(images))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), images) for y in (result, expected)))


def test_a_model_that_is_frozen_in_training_mode_keeps_its_weights():
    model = without_filters().train()
    fast = optimized(model, True)
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))
    torch.testing.assert_close(fast.eval()(IMAGES), model.eval()(IMAGES))


@pytest.mark.parametrize("make", [slimmed, without_filters])
def test_a_frozen_model_follows_a_new_state(make):
    fast, other = optimized(make(), True), make()
    narrow = flops(fast, IMAGES)
    fast.load_state_dict(fast.state_dict())
    state = optimized(other, False).state_dict()
    torch.testing.assert_close(torch.func.functional_call(fast, state, IMAGES), other(IMAGES))
    assert flops(fast, IMAGES) == narrow
    fast.load_state_dict(state)
    torch.testing.assert_close(fast(IMAGES), other(IMAGES))
    assert make is without_filters or flops(fast, IMAGES) == narrow


@pytest.mark.parametrize("frozen", [False, True])
def test_copies_and_casts_stay_narrow(frozen):
    model = (without_filters if frozen else slimmed)()
    fast, file = optimized(model, frozen), io.BytesIO()
    torch.save(fast, file)
    for each in (
        copy.deepcopy(fast),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        optimized(fast, frozen),
    ):
        each.to(torch.float32, memory_format=torch.channels_last)
        torch.testing.assert_close(each(IMAGES.float()), model(IMAGES).float())
        assert flops(each, IMAGES.float()) == flops(fast, IMAGES)


def test_a_call_affects_neither_other_threads_nor_later_calls():
    model, inner, results = slimmed(), torch.randn(2, 8, 5, 5, dtype=torch.float64), []
    fast = optimized(model, True)

    class Meanwhile(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is not F.linear:
                return func(*args, **kwargs or {})
            assert args[0].shape[1] == 4
            thread = threading.Thread(target=lambda: results.append(fast.blocks(inner)))
            thread.start()
            thread.join()
            raise KeyboardInterrupt

    with Meanwhile(), pytest.raises(KeyboardInterrupt):
        fast(IMAGES)
    torch.testing.assert_close([*results, fast.blocks(inner)], [model.blocks(inner)] * 2)


class Between(nn.Module):
    def __init__(self, function, *middle, last=None):
        super().__init__()
        self.first, self.other = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(3, 8, 3, padding=1)
        self.middle, self.last, self.function = nn.Sequential(*middle), last or nn.Conv2d(8, 4, 3), function

    def forward(self, x):
        return self.last(self.function(self, self.middle(self.first(x)), x))


def same(_m, h, _x):
    return h


def changed_through_a_view(_m, h, x):
    h.transpose(2, 3).add_(x[:, :1].transpose(2, 3))
    return h


SCRIPTED = torch.jit.CompilationUnit("def mixed(x):\n  return x + x.sum(1, keepdim=True)\n").mixed
#: Those that start with "whole" have channels that can't be removed.
MODELS = {
    "zero padding": lambda: Between(same, nn.GELU(), last=nn.Conv2d(8, 4, 3, 2, 2, 2)),
    "same padding": lambda: Between(same, nn.SiLU(), last=nn.Conv2d(8, 4, (2, 3), padding="same")),
    "reflection": lambda: Between(
        same, nn.Sigmoid(), last=nn.Conv2d(8, 4, 3, padding=1, padding_mode="reflect")
    ),
    "transposed": lambda: Between(
        same, nn.Upsample(scale_factor=2), last=nn.ConvTranspose2d(8, 4, 3, 2, 1, 1)
    ),
    "depthwise": lambda: Between(same, nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU6()),
    "grouped": lambda: Between(same, nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.ReLU()),
    "concatenation": lambda: Between(
        lambda m, h, x: torch.cat([x, h, m.other(x)], 1), last=nn.Conv2d(19, 4, 1)
    ),
    "sum": lambda: Between(lambda m, h, x: h - 2 * m.other(x) + 1),
    "product": lambda: Between(lambda m, h, x: h * m.other(x).mean((2, 3), keepdim=True).sigmoid()),
    "flattening": lambda: Between(
        lambda _m, h, _x: h.view(h.shape[0], -1), nn.AdaptiveAvgPool2d(2), last=nn.Linear(32, 4)
    ),
    "channels last": lambda: Between(
        lambda _m, h, _x: h.permute(0, 2, 3, 1), nn.Dropout2d(0), last=nn.Linear(8, 4)
    ),
    "whole at a padded depthwise border": lambda: Between(
        same, nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Tanh()
    ),
    "whole at a padded average": lambda: Between(same, nn.AvgPool2d(3, 1, 1), nn.ZeroPad2d(1)),
    "whole in a softmax": lambda: Between(same, nn.Softmax(1)),
    "whole where they are counted": lambda: Between(lambda _m, h, _x: h / h.shape[1]),
    "whole in a fixed shape": lambda: Between(lambda _m, h, _x: h.view(-1, 8, *_x.shape[2:])),
    "whole under a branch on a size": lambda: Between(lambda _m, h, x: h if len(x) == 1 else h.flip(1)),
    "whole under a branch on a state": lambda: Between(
        lambda _m, h, _x: h.flip(1) if torch.is_grad_enabled() else h
    ),
    "whole behind a view": lambda: Between(changed_through_a_view),
    "whole in TorchScript": lambda: Between(lambda _m, h, _x: SCRIPTED(h) + h),
    "whole in a checkpoint": lambda: Between(lambda m, h, x: h + checkpoint(m.other, x, use_reentrant=False)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODELS)
def test_constant_channels_through_each_operator(name):
    model = trained(MODELS[name]())
    cut(model.first, "weight")
    cut(model.other, "weight")
    fast = optimized(model, True)
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))
    (first,) = (x for x in ops.sparse.summary(fast).layers if x.name == "first.weight")
    assert first.narrow_shape[0] == (8 if name.startswith("whole") else 4), first.note


@pytest.mark.parametrize("frozen", [False, True])
def test_groups_go_whole_or_stay_equal(frozen):
    layers = (
        nn.Conv2d(3, 16, 1),
        nn.GroupNorm(4, 16),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, groups=4),
        nn.Conv2d(16, 4, 1),
    )
    model = trained(nn.Sequential(*layers))
    prune.custom_from_mask(
        model[4],
        "weight",
        torch.isin(torch.arange(16), torch.tensor([0, 1, 2, 9])).expand(4, 16)[..., None, None],
    )
    fast = optimized(model, frozen)
    shapes = [x.narrow_shape[:2] for x in ops.sparse.summary(fast).layers]
    assert shapes == [(8, 3), (6, 4), (4, 6)]
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_layer_norm_still_counts_its_removed_zeros(frozen):
    model = trained(nn.Sequential(nn.Linear(10, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 4)))
    cut(model[0], "weight", "bias")
    cut(model[3], "weight", axis=1)
    fast = optimized(model, frozen, IMAGES[0, 0])
    assert flops(fast, IMAGES) * 2 == flops(model, IMAGES)
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(10, 8), nn.Linear(10, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.c(self.a(x).tanh()) * self.c(self.b(x).tanh())


def test_a_layer_that_is_called_twice_sees_different_constants():
    model = trained(Shared())
    cut(model.a, "weight")
    cut(model.b, "weight")
    torch.testing.assert_close(optimized(model, True, IMAGES)(IMAGES), model(IMAGES))


def test_a_constant_that_depends_on_an_attribute_follows_it():
    model = trained(Between(lambda m, h, _x: h + m.number))
    model.number = 1.0
    cut(model.first, "weight")
    fast = optimized(model, True)
    assert flops(fast, IMAGES) < 0.6 * flops(model, IMAGES)
    fast.number = model.number = 3.0
    torch.testing.assert_close(fast(IMAGES), model(IMAGES))


def test_what_is_left_is_aligned_and_still_skips_its_blocks():
    model = trained(nn.Sequential(nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64)))
    mask = (torch.rand(64, 64) < 0.1).logical_or(torch.eye(64)) & (torch.arange(64) < 27)
    prune.custom_from_mask(model[2], "weight", mask)
    for frozen in (False, True):
        last = ops.sparse.summary(fast := optimized(model, frozen, IMAGES)).layers[-1]
        assert (last.narrow_shape, last.runs) == ((64, 32), "narrow, sparse")
        torch.testing.assert_close(fast(IMAGES), model(IMAGES))
