"""Moving the activation that follows a pruned layer into that layer's kernel."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from opsmith._matmul import Activation
from opsmith._pruning.layers import Absorbed, PrunedLinear
from opsmith._pruning.trace import run_aside
from opsmith._torch.activations import activation_after

#: The name of the module that activates each layer's output, by the layer's name.
Pairs = dict[str, str]


def find_pairs(model: nn.Module, example_inputs: Any) -> Pairs:
    """The linear layers whose output goes to one activation alone, each running once, in evaluation mode."""
    names, watch = _candidates(model), _Watch()
    with ExitStack() as undo, watch:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        # Hooks would miss a call that names `forward` itself.
        for module in names:
            if type(module) is nn.Linear or _is_stateless(module):
                run = watch.run_layer if type(module) is nn.Linear else watch.run_leaf
                module.forward = partial(run, module, module.forward)
                undo.callback(delattr, module, "forward")
        try:
            _results = run_aside(model, example_inputs)
        except Exception:  # the example may suit only training
            return {}
        watch.note_survivors()
    return {
        names[layer]: names[leaf]
        for layer, (leaf, *others) in watch.readers.items()
        if leaf and not others and watch.calls[layer] == watch.calls[leaf] == 1 and _activation_of(leaf)
    }


def absorb(model: nn.Module, pairs: Mapping[str, str]) -> None:
    """For those of the layers that are pruned. The pairs may come from a file, and so from another model."""
    if len(set(pairs.values())) < len(pairs):
        raise ValueError("it gives two layers the same activation")
    modules, candidates = dict(model.named_modules(remove_duplicate=False)), _candidates(model)
    for layer_name, leaf_name in pairs.items():
        layer, leaf = modules.get(layer_name), modules.get(leaf_name)
        claim = f"{layer_name} is to apply {leaf_name!r}"
        if not isinstance(layer, nn.Linear):
            raise ValueError(f"{claim}, but isn't one of the model's linear layers")
        if leaf is None or not (activation := _activation_of(leaf)):
            raise ValueError(f"{claim}, which isn't one of the model's activations")
        if isinstance(layer, PrunedLinear) and layer in candidates and leaf in candidates:
            vars(layer)["follower"] = follower = Absorbed(leaf, activation, _works_in_place(leaf))
            model.set_submodule(leaf_name, follower)


def pairs_in(model: nn.Module) -> Pairs:
    """Those that have been absorbed. It may be part of the model that they were found in, or hold that."""
    names = {module: name for name, module in model.named_modules()}
    return {
        name: names[layer.follower]
        for layer, name in names.items()
        if isinstance(layer, PrunedLinear) and layer.follower in names
    }


def release(model: nn.Module) -> None:
    """Puts every activation back, with the hooks that its stand-in has been given."""
    for module in list(model.modules()):
        if isinstance(module, PrunedLinear):
            vars(module).pop("follower", None)
        for name, child in module._modules.items():
            if isinstance(child, Absorbed):
                module._modules[name] = child.original
                for kind in (each for each in vars(child) if each.startswith("_forward_")):
                    getattr(child.original, kind).update(getattr(child, kind))


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        #: What has read each layer's output: a leaf that was given it alone, or None for anything else.
        self.readers: dict[nn.Module, list[nn.Module | None]] = {}
        self._makers = WeakTensorKeyDictionary()
        self._in_leaf: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self._note_use((args, kwargs))
        return func(*args, **kwargs or {})

    def run_layer(
        self, layer: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Tensor:
        self.calls[layer] += 1
        self._makers[output := forward(*args, **kwargs)] = layer
        return output

    def run_leaf(self, leaf: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.calls[leaf] += 1
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            return forward(*args, **kwargs)
        self._note_use(args, leaf)
        self._in_leaf = args[0]
        output = forward(*args)
        if output is args[0]:  # it worked in place, and its result's readers aren't the layer's
            output = output.clone()
        self._in_leaf = None
        return output

    def note_survivors(self) -> None:
        """An output that outlives the run has been returned or stored, for others to read."""
        self._note_use(list(self._makers))

    def _note_use(self, values: object, reader: nn.Module | None = None) -> None:
        for x in tree_leaves(values):
            if isinstance(x, Tensor) and x is not self._in_leaf and x in self._makers:
                self.readers.setdefault(self._makers[x], []).append(reader)


def _candidates(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that have one name, and whose `forward` is their class's."""
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return {x: name for name, x in model.named_modules() if places[x] == 1 and "forward" not in vars(x)}


def _is_stateless(module: nn.Module) -> bool:
    return not (module._modules or module._parameters or module._buffers)


def _evaluating(module: nn.Module) -> nn.Module:
    twin = copy.copy(module)
    twin.training = False
    return twin


def _works_in_place(module: nn.Module) -> bool:
    x = torch.zeros(2, 2, device="cpu")
    return _evaluating(module).forward(x) is x


def _activation_of(module: nn.Module) -> Activation | None:
    """The name of what it computes in evaluation mode, if a kernel can apply that."""
    if not _is_stateless(module):
        return None
    twin = _evaluating(module)
    try:
        probe = torch.full((2, 2), -1.0, device="cpu")
        if twin.forward(probe) is not probe and (probe != -1).any():  # it leaves something else in its input
            return None
        tracer = make_fx(torch.func.functionalize(lambda x: twin.forward(x.clone())))
        graph = tracer(torch.zeros(2, 2, device="cpu")).graph
    except Exception:  # it may take anything
        return None
    _, entry, *nodes, output = graph.nodes
    found = activation_after(entry, lambda _: False, lambda node: list(node.users))
    return cast(Activation, found[0]) if found and found[1] == nodes and output.args[0] is nodes[-1] else None
