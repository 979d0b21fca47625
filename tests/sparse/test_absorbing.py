"""A pruned layer takes over the activation after it, and the model must not be able to tell."""

import copy
import io
import json
import zipfile

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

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


def returns_its_input(self, x):
    self.activate(sums := self.layer(x))
    return sums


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
    "in place": lambda: Pair(returns_its_input, nn.ReLU(inplace=True)),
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
            with torch.no_grad():
                outcomes[-1] += [each(X), *each.kept]
        torch.testing.assert_close(*outcomes)


class Spoils(nn.Module):
    def forward(self, x):
        return F.relu(x.mul_(2) / 2)


def reads_them_afterwards(self, x):
    return self.activate(sums := self.layer(x)) + sums


def changes_them_first(self, x):
    sums = self.layer(x)
    sums[0].neg_()
    return self.activate(sums)


def activates_them_twice(self, x):
    return self.activate(sums := self.layer(x)).add_(1) * self.activate(sums)


OTHER_PATHS = [
    reads_them_afterwards,
    changes_them_first,
    activates_them_twice,
    returns_its_input,
    lambda self, x: self.layer(x),
    lambda self, x: self.activate(self.layer(x) - 1),
    lambda self, x: ops.matmul(sums := self.layer(x), sums.T),
    lambda self, x: torch.cat(tensors=[sums := self.layer(x), x.new_ones(sums.shape, device=sums.device)]),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activation", [nn.GELU(), nn.ReLU(inplace=True), Spoils()], ids=repr)
def test_paths_that_the_example_did_not_take_give_what_they_did(activation, compiled, mode):
    model = pruned(Pair(plain, activation))
    fast = optimized(model)
    assert (fast.layer.activation is None) == isinstance(activation, Spoils)
    for fast.function in OTHER_PATHS:
        model.function = fast.function
        torch.compiler.reset()
        run = torch.compile(fast, backend="aot_eager", fullgraph=True) if compiled else fast
        with mode():
            result, expected = run(X), model(X)
        torch.testing.assert_close(result.clone(), expected)


@pytest.mark.parametrize("change", [lambda sums: None, torch.Tensor.neg_])
@torch.no_grad()
def test_a_graph_may_break_between_the_two(change):
    def breaks(self, x):
        sums = self.layer(x)
        torch._dynamo.graph_break()
        change(sums)
        torch._dynamo.graph_break()
        return self.activate(sums) + sums

    model = pruned(Pair(plain))
    fast = optimized(model)
    fast.function = model.function = breaks
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(fast, backend="aot_eager")(X), model(X))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_may_end_between_the_two(reentrant):
    model, x = chain(nn.GELU(), nn.GELU()), X.clone().requires_grad_()
    found = []
    for each in (optimized(model), model):
        each[3](checkpoint(each[:3], x, use_reentrant=reentrant)).sum().backward()
        found.append(x.grad)
        x.grad = None
    torch.testing.assert_close(*found)


def test_the_output_is_read_as_it_would_have_been_computed():
    model = chain(nn.GELU())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        sums, expected = optimized(model)[0](X), model[0](X)
    assert not sums.requires_grad
    torch.testing.assert_close(sums.clone(), expected)
    torch.testing.assert_close(copy.deepcopy(sums), expected)
    assert sums.tolist() == expected.tolist()


@torch.no_grad()
def test_it_is_not_computed_from_an_input_that_has_changed():
    sums = optimized(chain(nn.GELU()))[0](x := X.clone())
    x.zero_()
    with pytest.raises(RuntimeError, match="its input or parameters have been changed in place"):
        sums.sum()


@pytest.mark.parametrize(
    "transform",
    [
        torch.vmap,
        lambda model: make_fx(model)(-X),
        lambda model: torch.jit.trace(model, -X),
        lambda model: torch.export.export(model, (-X,)).module(),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_other_tracers_see_both_modules(transform):
    model = chain(nn.GELU())
    torch.testing.assert_close(transform(optimized(model))(X), model(X))


def runs_gelu_apart(model):
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        model(X)
    return any(event.name == "aten::gelu" for event in profile.function_events)


@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_it_is_one_call_in_evaluation_mode(training):
    model = chain(nn.GELU()).train(training)
    fast = optimized(model)
    assert [each.training for each in fast.modules()] == [training] * 4
    torch.save(fast.eval(), file := io.BytesIO())
    for each in (copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False), fast):
        torch.testing.assert_close(each(X), model(X))
        assert not runs_gelu_apart(each) and runs_gelu_apart(each.train())


@torch.no_grad()
def test_it_compiles_to_one_call_in_evaluation_mode():
    def note(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return make_boxed_func(graph)

    model, graphs = chain(nn.GELU()), []
    compiled = torch.compile(optimized(model), backend=aot_autograd(fw_compiler=note), fullgraph=True)
    for training in (False, True):
        torch.testing.assert_close(compiled.train(training)(X), model(X))
        assert sum(name.startswith("opsmith.") for name in graphs[-1]) == 1
        assert ("aten.gelu.default" in graphs[-1]) == training


@torch.no_grad()
def test_the_two_may_be_compiled_apart():
    model = chain(nn.GELU())
    for part in range(2):
        fast = optimized(model)
        fast[part].compile(backend="eager")
        torch.testing.assert_close(fast(X), model(X))


@pytest.mark.parametrize(
    "change", [lambda layer: nn.Sequential(layer, nn.Linear(16, 16)), lambda _: nn.Linear(16, 16)]
)
@torch.no_grad()
def test_the_layer_may_be_wrapped_or_replaced_afterwards(change):
    model = chain(nn.GELU())
    fast = optimized(model)
    for each in (fast, model):
        torch.manual_seed(0)
        each[0] = change(each[0])
    torch.testing.assert_close(fast(X), model(X))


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
@torch.no_grad()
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


@torch.no_grad()
def test_loading_allows_for_hooks_and_sharing(saved):
    model, path = saved
    hooked, shared = copy.deepcopy(model), copy.deepcopy(model)
    hooked[0].register_forward_hook(lambda _, args, output: output - 1)
    shared[3] = shared[1]
    for skeleton in (hooked, shared):
        torch.testing.assert_close(ops.sparse.load_model(skeleton, path)(X), skeleton(X))


@torch.no_grad()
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
