"""An Inductor pass that moves the activation after a pruned layer into that layer's epilogue.

Only a compiler sees every reader of the layer's output, so an uncompiled model runs the two apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from opsmith._torch import compat
from opsmith._torch.activations import activation_after
from opsmith._torch.graphs import CAST, value
from opsmith._torch.library import registered

#: The operators that `sparse.linear` may become in a graph.
_LAYERS = ("sparse_linear", "masked_linear", "linear")


def register() -> None:
    for name in _LAYERS:
        compat.register_graph_pattern(
            compat.AnyCallOf(registered(name).overload), pass_dict=compat.post_grad_passes[0]
        )(_fuse)


def _fuse(match: Any, *_: Any, **__: Any) -> None:
    layer = match.output_node()
    names = compat.argument_names(layer.target)

    def by_name(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs

    given, dtype = by_name(layer.args, layer.kwargs), value(layer).dtype
    # A kernel that was asked for by name may have no epilogue.
    if not dtype.is_floating_point or any(
        given.get(name) is not None for name in ("activation", "residual", "gate", "kernel_")
    ):
        return

    def is_cast(node: Node) -> bool:
        return node.target is CAST and value(node).dtype in (dtype, torch.promote_types(dtype, torch.float32))

    def cast_after(node: Node) -> list[Node]:
        return [user for user in node.users if len(node.users) == 1 and is_cast(user)]

    found = activation_after(layer, is_cast, lambda node: list(node.users))
    if found is None:
        return
    activation, nodes = found
    if value(nodes[-1]).dtype != dtype:
        nodes = nodes + cast_after(nodes[-1])
    if value(nodes[-1]).dtype == dtype:
        layer.args, layer.kwargs = tuple((given | {"activation": activation}).values()), {}
        # Inductor lays the arguments out like these, one for one.
        if eager := layer.meta.get("eager_input_vals"):
            layer.meta["eager_input_vals"] = (
                tuple((by_name(*eager) | {"activation": activation}).values()),
                {},
            )
        nodes[-1].replace_all_uses_with(layer)
        for node in reversed(nodes):
            layer.graph.erase_node(node)
