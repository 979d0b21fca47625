"""Keeping images channels-last from one convolution to the next, without misleading what reads strides."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from opsmith._torch.graphs import Builder, aten, is_packed, is_tensor, same, value

_READ_STORAGE = (aten.as_strided, aten.as_strided_, aten.as_strided_scatter, aten.resize, aten.resize_as)


class Layouts:
    """Inductor follows the strides of the nodes' fake values, so those are what must be kept up to date."""

    def __init__(self, graph: Graph) -> None:
        self._may_change = not any(
            getattr(node.target, "overloadpacket", None) in _READ_STORAGE for node in graph.nodes
        )
        self._before: dict[Node, Any] = {}  #: the former values of nodes whose strides have changed

    def channels_last(self, node: Node, build: Builder) -> Node:
        """Inductor makes the copy part of whatever elementwise work comes before it."""
        if not self._may_change or value(node).dim() != 4 or is_packed(value(node), [0, 2, 3, 1]):
            return node
        return build(aten.clone.default, node, memory_format=torch.channels_last)

    def replace(self, old: Node, new: Node, build: Builder) -> Node:
        if not same(value(old).stride(), value(new).stride()):
            if self._may_change:
                self._before[new] = self._before.get(old, value(old))
            else:
                new = _with_strides_of(value(old), new, build)
        elif old in self._before:
            self._before[new] = self._before[old]
        old.replace_all_uses_with(new)
        return new

    def visit(self, node: Node) -> None:
        """Call it on each node in order."""
        changed = [each for each in node.all_input_nodes if each in self._before]
        if node.op == "output" and "user_visible_output_idxs" in node.meta:
            # Inductor restores the results' strides. Those of a tensor saved for backward may change, unless
            # they are symbols.
            changed = [each for each in changed if has_free_symbols(value(each).stride())]
        elif changed and _follows_any_layout(node) and self._refresh(node):
            return
        for each in filter(is_tensor, changed):
            node.replace_input_with(each, _with_strides_of(self._before[each], each, Builder(node)))

    def _refresh(self, node: Node) -> bool:
        target: Any = node.target
        try:
            result = target(*value(node.args), **value(dict(node.kwargs)))
        except (RuntimeError, ValueError):  # such as a view as another dtype
            return False
        old = node.meta.get("val")
        node.meta["val"] = result
        if isinstance(result, tuple | list) or (
            isinstance(old, Tensor) and not same(old.stride(), result.stride())
        ):
            self._before[node] = old
        return True


def _follows_any_layout(node: Node) -> bool:
    if node.op != "call_function" or node.meta.get("unbacked_bindings"):
        return False
    if node.target is operator.getitem:
        return True
    generated = node.target in lowering.lowerings and node.target not in lowering.fallbacks
    return generated and isinstance(node.target, torch._ops.OpOverload) and node.target != aten.sym_stride.int


def _with_strides_of(model: Tensor, node: Node, build: Builder) -> Node:
    """A copy, if need be, whose dimensions lie in the same order as the model's."""
    order = torch._prims_common.compute_elementwise_output_logical_to_physical_perm(model)[0]
    permuted = build(aten.permute.default, node, order)
    packed = build(aten.clone.default, permuted, memory_format=torch.contiguous_format)
    return build(aten.permute.default, packed, [order.index(axis) for axis in range(len(order))])
