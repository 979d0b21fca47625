"""A backward pass runs in the modes of its forward, though on another thread or after their `with` blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from opsmith._runtime.native import core
from opsmith._torch import compat

#: `tuning` and `deterministic`.
Modes = tuple[bool, bool]
DEFAULTS = (False, False)
_KEY = "opsmith_modes"


def any_active() -> bool:
    return bool(core.current_modes() != DEFAULTS)


def attach(node: Any) -> None:
    """Attaches this thread's modes to an autograd node."""
    if _KEY not in node.metadata:
        node.metadata[_KEY] = call_in_inherited(core.current_modes)


def nodes_since(start: int, outputs: Iterable[object]) -> Iterator[Any]:
    """Every node behind `outputs` whose sequence number is `start` or more."""
    pending: list[Any] = [node_of(output) for output in outputs if isinstance(output, torch.Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen or hasattr(node, "variable") or compat.sequence_number(node) < start:
            continue
        seen.add(node)
        yield node
        pending += [parent for parent, _ in node.next_functions]


def node_of(tensor: torch.Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that autograd no longer differentiates, since its base was changed
        return None


def call_in_inherited(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls it in the modes that are attached to the autograd node that is running, if one is."""
    node: Any = compat.current_autograd_node()
    if node is None or (modes := node.metadata.get(_KEY, DEFAULTS)) == DEFAULTS:
        return function(*args, **kwargs)
    return call_in(modes, function, *args, **kwargs)


def joined(modes: Modes) -> Modes:
    """These modes together with this thread's."""
    tuning, deterministic = core.current_modes()
    return tuning or modes[0], deterministic or modes[1]


def call_in(modes: Modes, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tuning, deterministic = joined(modes)
    before = core.exchange_mode("tuning", tuning), core.exchange_mode("deterministic", deterministic)
    try:
        return function(*args, **kwargs)
    finally:
        core.exchange_mode("tuning", before[0])
        core.exchange_mode("deterministic", before[1])
