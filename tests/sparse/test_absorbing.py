"""A pruned layer takes over the activation after it, and the model must not be able to tell."""

import copy
import io
import json
import zipfile

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opsmith as ops
from opsmith.sparse import _masks

X = torch.linspace(-2, 2, 64).view(4, 16)


def pruned(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.detach().mul_(_masks.two_four(16, 16))
    return model.eval()


def optimized(model):
    return ops.sparse.optimize(model, X, tune=False)


def chain(*activations):
    return pruned(nn.Sequential(*(part for each in activations for part in (nn.Linear(16, 16), each))))


class Pair(nn.Module):
    def __init__(self, function, activation=None):
        super().__init__()
        self.layer, self.activate, self.function = nn.Linear(16, 16), activation or nn.GELU(), function
        self.kept = []

    def forward(self, x):
        return self.function(self, x)


class Scaled(nn.Module):
    def forward(self, x, scale=1):
        return F.gelu(x * scale)


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(F.gelu(x), training=self.training)


def plain(self, x):
    return self.activate(self.layer(x))


def keeps_the_sums(self, x):
    self.kept[:] = [sums := self.layer(x)]
    return self.activate(sums)


def adds_the_sums_in_training(self, x):
    sums = self.layer(x)
    return self.activate(sums) + (sums if self.training else 0)


def with_its_own_forward():
    model = Pair(plain)
    model.layer.forward = model.layer.forward  # as offloading libraries replace it
    return model


MODELS = {
    "kept": lambda: Pair(keeps_the_sums),
    "training": lambda: Pair(adds_the_sums_in_training),
    "dropout": lambda: Pair(plain, Noisy()),
    "keyword": lambda: Pair(lambda self, x: self.activate(self.layer(x), scale=2), Scaled()),
    "layer.forward": lambda: Pair(lambda self, x: plain(self, x) + self.layer.forward(x)),
    "activate.forward": lambda: Pair(lambda self, x: plain(self, x) + self.activate.forward(x)),
    "replaced forward": with_its_own_forward,
}


@pytest.mark.parametrize("name", MODELS)
def test_other_uses_of_either_module_give_what_they_did(name):
    model = pruned(MODELS[name]())
    fast = optimized(model)
    for training in (False, True, False):
        outcomes = []
        for each in (fast, model):
            torch.manual_seed(0)
            result = each.train(training)(X)
            outcomes.append([result, *each.kept, *torch.autograd.grad(result.sum(), each.layer.bias)])
        torch.testing.assert_close(*outcomes)


def runs_gelu_apart(model):
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        model(X)
    return any(event.name == "aten::gelu" for event in profile.function_events)


@pytest.mark.parametrize("training", [False, True])
def test_it_is_one_call_in_evaluation_mode(training):
    model = chain(nn.GELU()).train(training)
    fast = optimized(model)
    assert [each.training for each in fast.modules()] == [training] * 4
    torch.save(fast.eval(), file := io.BytesIO())
    for each in (copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False), fast):
        torch.testing.assert_close(each(X), model(X))
        assert not runs_gelu_apart(each) and runs_gelu_apart(each.train())


def test_it_compiles_in_either_mode():
    model = chain(nn.GELU())
    compiled = torch.compile(optimized(model), backend="eager", fullgraph=True)
    for training in (False, True):
        torch.testing.assert_close(compiled.train(training)(X), model(X))


def test_the_two_may_be_compiled_apart():
    model = chain(nn.GELU())
    for part in range(2):
        fast = optimized(model)
        fast[part].compile(backend="eager")
        torch.testing.assert_close(fast(X), model(X))


@pytest.mark.parametrize(
    "change", [lambda layer: nn.Sequential(layer, nn.Linear(16, 16)), lambda _: nn.Linear(16, 16)]
)
def test_wrapping_or_replacing_the_layer_afterwards_is_an_error(change):
    fast = optimized(chain(nn.GELU()))
    fast[0] = change(fast[0])
    with pytest.raises(RuntimeError, match="moved this gelu into the pruned layer before it"):
        fast(X)


def doubles_once(model):
    def hook(_layer, _args, output):
        handle.remove()
        return 2 * output

    handle = model[0].register_forward_hook(hook)


@pytest.mark.parametrize(
    "add_hook",
    [
        lambda model: model[0].register_forward_hook(lambda _, args, output: output - 1),
        lambda model: model[1].register_forward_pre_hook(lambda _, args: args[0] - 1),
        lambda model: model[1].register_forward_hook(lambda _, args, output: args[0] + output),
        doubles_once,
    ],
)
def test_hooks_that_come_later_see_the_sums(add_hook):
    model = chain(nn.GELU())
    fast = optimized(model)
    add_hook(model), add_hook(fast)
    for _ in range(2):
        torch.testing.assert_close(fast(X), model(X))
    torch.testing.assert_close(optimized(fast)(X), model(X))


@pytest.fixture
def saved(tmp_path):
    model = chain(nn.GELU(), nn.GELU())
    ops.sparse.save_model(optimized(model), path := tmp_path / "model.zip")
    return model, path


def test_loading_allows_for_hooks_and_sharing(saved):
    model, path = saved
    hooked, shared = copy.deepcopy(model), copy.deepcopy(model)
    hooked[0].register_forward_hook(lambda _, args, output: output - 1)
    shared[3] = shared[1]
    for skeleton in (hooked, shared):
        torch.testing.assert_close(ops.sparse.load_model(skeleton, path)(X), skeleton(X))


def test_a_part_of_a_model_is_saved_under_its_own_names(tmp_path):
    model = chain(nn.GELU(), nn.Sigmoid(), nn.ReLU())
    part, expected = (nn.Sequential(*each[2:]) for each in (optimized(model), model))
    ops.sparse.save_model(part, tmp_path / "part.zip")
    loaded = ops.sparse.load_model(expected, tmp_path / "part.zip")
    assert [layer.activation for layer in loaded[::2]] == ["sigmoid", "relu"]
    torch.testing.assert_close(loaded.eval()(X), expected(X))


def with_header(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["header.json"] = json.dumps(json.loads(members["header.json"]) | change)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("activations", "message"),
    [
        ({"0": "1", "2": "1"}, "two layers the same activation"),
        ({"9": "1"}, "9 is to apply '1', but isn't one of the model's linear layers"),
        ({"0": "2"}, "0 is to apply '2', which isn't one of the model's activations"),
        ({"0": 1}, "its activations aren't names"),
        (["03"], "its activations aren't names"),
    ],
)
def test_a_header_with_impossible_pairs_is_refused(saved, activations, message):
    model, path = saved
    with_header(path, {"activations": activations})
    with pytest.raises(ValueError, match=rf"model\.zip: .*{message}"):
        ops.sparse.load_model(model, path)
