"""A backward pass runs in the modes of its forward, though on another thread or after their `with` blocks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from opsmith._runtime.native import core
from opsmith._torch import compat

_KEY = "opsmith_modes"
_DEFAULTS = (False, False)


class InheritedMode(compat.DispatchMode):  # type: ignore[misc]
    """A dispatch mode that `attach` passes on."""


def any_active() -> bool:
    return core.current_modes() != _DEFAULTS or compat.dispatch_mode_count() > 0


def attach(node: Any, mode: InheritedMode | None = None) -> None:
    """Attaches this thread's modes to an autograd node, with `mode` or else the innermost InheritedMode."""
    if _KEY in node.metadata:
        return
    node.metadata[_KEY] = call_in_inherited(core.current_modes)
    active = (each for each in reversed(compat.dispatch_modes()) if isinstance(each, InheritedMode))
    if mode := mode or next(active, None):
        node.register_prehook(lambda _grads: _enter_for_one_node(mode))


def attach_since(start: int, outputs: Iterable[object], mode: InheritedMode | None = None) -> None:
    """Calls `attach` on every node behind `outputs` whose sequence number is `start` or more."""
    pending: list[Any] = [_node_of(output) for output in outputs if isinstance(output, torch.Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or hasattr(node, "variable") or compat.sequence_number(node) < start:
            continue
        seen.add(node)
        attach(node, mode)
        pending += [parent for parent, _ in node.next_functions]


def call_in_inherited(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it in the modes that are attached to the autograd node that is running, if one is."""
    node: Any = compat.current_autograd_node()
    if node is None or (modes := node.metadata.get(_KEY, _DEFAULTS)) == _DEFAULTS:
        return function(*args, **kwargs)
    tuning, deterministic = core.current_modes()
    core.exchange_mode("tuning", tuning or modes[0])
    core.exchange_mode("deterministic", deterministic or modes[1])
    try:
        return function(*args, **kwargs)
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
    if mode not in compat.dispatch_modes():
        compat.push_dispatch_mode(mode)
