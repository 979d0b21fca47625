"""Recognising an activation in a graph by what it computes, however a model or a decomposition spells it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from opsmith._epilogue import ACTIVATIONS
from opsmith._torch.graphs import CAST, aten

# Only smooth functions: agreement at some points says nothing of a clamp that lies beyond them.
_SMOOTH = {
    aten.add.Tensor,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.pow.Tensor_Scalar,
    aten.neg.default,
    aten.reciprocal.default,
    aten.exp.default,
    aten.erf.default,
    aten.tanh.default,
    aten.sigmoid.default,
    aten.silu.default,
    aten.gelu.default,
}
_MOST_NODES = 24
_TOLERANCE = 1e-7  # passes constants that are written with eight digits; the two GELUs differ by 5e-4


Users = Callable[[Node], list[Node]]


def activation_after(
    entry: Node, is_cast: Callable[[Node], bool], users: Users
) -> tuple[str, list[Node]] | None:
    """The activation that alone uses `entry`, and its nodes in order. Casts may be among them."""
    if [user.target for user in users(entry)] == [aten.relu.default]:
        return "relu", users(entry)
    region = _elementwise_region(entry, is_cast)
    if not region:
        return None
    with _disable_current_modes():
        probe = torch.linspace(-12, 12, 192, dtype=torch.float64, device="cpu")
        probe = torch.cat([probe, probe * 100])
        results: dict[Node, Any] = {entry: probe}
        for node in region:
            args: Any = map_arg(node.args, results.__getitem__)
            target: Any = node.target
            results[node] = args[0] if target is CAST else target(*args, **node.kwargs)
            for name in ("gelu", "gelu_tanh", "silu", "sigmoid"):
                agrees = torch.allclose(results[node], ACTIVATIONS[name](probe), _TOLERANCE, _TOLERANCE)
                if agrees and (nodes := _enclosed(node, region, users)):
                    return name, nodes
    return None


def _elementwise_region(entry: Node, is_cast: Callable[[Node], bool]) -> list[Node]:
    """The nodes that depend on `entry` and on constants alone, each after its inputs."""
    region = [entry]
    for node in region:
        for user in node.users:
            joins = (user.target in _SMOOTH or is_cast(user)) and user not in region
            if joins and len(region) < _MOST_NODES and all(each in region for each in user.all_input_nodes):
                region += [] if any(isinstance(each, complex) for each in user.args) else [user]
    return region[1:]


def _enclosed(last: Node, region: list[Node], users: Users) -> list[Node]:
    """The nodes that make `last`, or none if anything else needs one of them or their input."""
    needed = {last}
    for node in reversed(region):
        if node in needed:
            needed.update(node.all_input_nodes)
    if any(user not in needed for node in needed - {last} for user in users(node)):
        return []
    return [node for node in region if node in needed]
