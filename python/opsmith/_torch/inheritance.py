"""A backward pass runs in the modes of its forward, though on another thread or after their `with` blocks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from opsmith._runtime.native import core

_KEY = "opsmith_modes"
_DEFAULTS = (False, False)


class InheritedMode(TorchDispatchMode):
    """A dispatch mode that `bequeath` passes on."""


def any_to_bequeath() -> bool:
    return core.current_modes() != _DEFAULTS or torch._C._len_torch_dispatch_stack() > 0


def bequeath(node: Any, mode: InheritedMode | None = None) -> None:
    """Leaves this thread's modes with a node of the autograd graph, and `mode` or else the innermost such."""
    if _KEY in node.metadata:
        return
    node.metadata[_KEY] = call(core.current_modes)
    active = (
        each for each in reversed(_get_current_dispatch_mode_stack()) if isinstance(each, InheritedMode)
    )
    if mode := mode or next(active, None):
        node.register_prehook(lambda _grads: _enter_for_one_node(mode))


def bequeath_since(start: int, outputs: Iterable[object], mode: InheritedMode | None = None) -> None:
    """The same for every node behind `outputs` whose sequence number is `start` or more."""
    pending: list[Any] = [_node_of(output) for output in outputs if isinstance(output, torch.Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or hasattr(node, "variable") or node._sequence_nr() < start:
            continue
        seen.add(node)
        bequeath(node, mode)
        pending += [parent for parent, _ in node.next_functions]


def call(function: Callable[..., Any], /, *args: Any) -> Any:
    """Calls it in the modes that were left with the node that is running, if one is."""
    node: Any = torch._C._current_autograd_node()
    if node is None or (modes := node.metadata.get(_KEY, _DEFAULTS)) == _DEFAULTS:
        return function(*args)
    tuning, deterministic = core.current_modes()
    core.exchange_mode("tuning", tuning or modes[0])
    core.exchange_mode("deterministic", deterministic or modes[1])
    try:
        return function(*args)
    finally:
        core.exchange_mode("tuning", tuning)
        core.exchange_mode("deterministic", deterministic)


def _node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd no longer differentiates, since its base was changed
        return None


def _enter_for_one_node(mode: InheritedMode) -> None:
    # Nothing need pop it: the engine restores the thread's state after each node, even one that raises.
    if mode not in _get_current_dispatch_mode_stack():
        torch._C._push_on_torch_dispatch_stack(mode)
