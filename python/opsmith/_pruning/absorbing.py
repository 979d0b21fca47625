"""Moving the activation that follows a pruned layer into that layer's kernel."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from opsmith._pruning.layers import PrunedLinear
from opsmith._pruning.trace import run_aside
from opsmith._torch.activations import activation_after

#: The name of the module that activates each layer's output, by the layer's name.
Pairs = dict[str, str]


class Absorbed(nn.Module):
    """Stands where an activation did, now that the layer before it applies that."""

    def __init__(self, original: nn.Module, layer: str) -> None:
        super().__init__()
        self.original, self.layer = original, layer

    def forward(self, input: Tensor) -> Tensor:
        return input


def find_pairs(model: nn.Module, example_inputs: Any) -> Pairs:
    """The linear layers whose output goes to one activation and nowhere else, where each of the two runs once."""
    names = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    unshared = {module: name for name, module in model.named_modules() if names[module] == 1}
    watch = _Watch()
    with ExitStack() as hooks, watch:
        for module in [each for each in unshared if not each._forward_hooks and not each._forward_pre_hooks]:
            if type(module) is nn.Linear:
                hooks.enter_context(module.register_forward_hook(watch.after_layer))
            elif _is_stateless(module):
                hooks.enter_context(module.register_forward_pre_hook(watch.before_leaf))
                hooks.enter_context(module.register_forward_hook(watch.after_leaf))
        watch.note_use(run_aside(model, example_inputs))
    return {
        unshared[layer]: unshared[leaf]
        for layer, (leaf, *others) in watch.readers.items()
        if leaf and not others and watch.calls[layer] == watch.calls[leaf] == 1 and _activation_of(leaf)
    }


def absorb(model: nn.Module, pairs: Mapping[str, str]) -> None:
    """For those of the layers that are pruned."""
    modules = dict(model.named_modules())
    for layer, leaf in pairs.items():
        if isinstance(pruned := modules.get(layer), PrunedLinear):
            if leaf not in modules or not (activation := _activation_of(modules[leaf])):
                raise ValueError(f"{layer} is to apply {leaf!r}, which isn't one of the model's activations")
            pruned.activation = activation
            model.set_submodule(leaf, Absorbed(modules[leaf], layer))


def pairs_in(model: nn.Module) -> Pairs:
    """Those that have been absorbed."""
    return {each.layer: name for name, each in model.named_modules() if isinstance(each, Absorbed)}


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[nn.Module] = Counter()
        #: What has read each layer's output: a leaf that was given it alone, or None for anything else.
        self.readers: dict[nn.Module, list[nn.Module | None]] = {}
        self._makers = torch.utils.weak.WeakTensorKeyDictionary()
        self._in_leaf: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        self.note_use((args, kwargs))
        return func(*args, **kwargs or {})

    def note_use(self, values: object, reader: nn.Module | None = None) -> None:
        for x in tree_leaves(values):
            if isinstance(x, Tensor) and x is not self._in_leaf and x in self._makers:
                self.readers.setdefault(self._makers[x], []).append(reader)

    def after_layer(self, layer: nn.Module, _args: Any, output: Tensor) -> None:
        self.calls[layer] += 1
        self._makers[output] = layer

    def before_leaf(self, leaf: nn.Module, args: tuple[Any, ...]) -> None:
        self.calls[leaf] += 1
        if len(args) == 1:
            self.note_use(args, leaf)
            self._in_leaf = args[0]

    def after_leaf(self, leaf: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if output is self._in_leaf and isinstance(output, Tensor):  # it worked in place
            self._makers.pop(output, None)
        self._in_leaf = None


def _is_stateless(module: nn.Module) -> bool:
    return not (module._modules or module._parameters or module._buffers)


def _activation_of(module: nn.Module) -> str | None:
    """The name of what it computes, if a kernel can apply that."""
    if not _is_stateless(module):
        return None
    try:
        graph = make_fx(torch.func.functionalize(lambda x: module(x.clone())))(
            torch.zeros(2, 2, device="cpu")
        ).graph
    except Exception:  # it may take anything
        return None
    _, copy, *nodes, output = graph.nodes
    found = activation_after(copy, lambda _: False, lambda node: list(node.users))
    return found[0] if found and found[1] == nodes and output.args[0] is nodes[-1] else None
