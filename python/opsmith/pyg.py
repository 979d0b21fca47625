"""PyTorch Geometric's layers on Opsmith's sparse kernels. It needs `torch_geometric`.

Each is a subclass with the same arguments and state. A call that it doesn't serve runs the original's code.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

try:
    from torch_geometric import nn as geometric
except ImportError as error:
    raise ImportError("opsmith.pyg needs PyTorch Geometric: pip install torch_geometric") from error
except AttributeError as error:
    if error.name != "script":
        raise
    raise ImportError(
        "this PyTorch Geometric calls torch.jit.script, which this PyTorch no longer has: "
        "upgrade torch_geometric, or set `torch.jit.script = lambda cls: cls` before importing it"
    ) from error

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn import functional as F
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops

from opsmith._ops.common.dtypes import FLOATS
from opsmith._ops.matmul.api import linear
from opsmith._ops.sparse.api import Reduce, spmm
from opsmith._ops.sparse.arithmetic import evaluate
from opsmith._runtime import arrays
from opsmith._runtime.native import core
from opsmith._runtime.operators import Function
from opsmith._torch import compat
from opsmith._torch.edge_index import Adjacency, adjacency_of, is_fresh

__all__ = ["GATConv", "GCNConv", "SAGEConv", "convert"]

Model = TypeVar("Model", bound=torch.nn.Module)
Size = Sequence[int | None] | None

_REDUCTIONS: dict[type, Reduce] = {
    geometric.aggr.SumAggregation: "sum",
    geometric.aggr.MeanAggregation: "mean",
    geometric.aggr.MaxAggregation: "max",
    geometric.aggr.MinAggregation: "min",
}
_FASTER_ON = ("cuda",)
_LARGE_PRODUCT = 2**35  # multiply-adds, with which the gain outweighs the host's time
_MOST_SCATTERED = 2**28  # atomic additions, which take about as long as sorting keeps the host
_scatter = Function("_aggregate")
_STEPS = ("message", "aggregate", "update", "edge_update")
_HOOKS = [
    f"_{step}_forward{kind}_hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for kind in ("", "_pre")
]


# PyTorch Geometric reads a layer's `propagate_type` comment. It skips a base class that has the same name, so
# each class repeats its base's.


class GCNConv(geometric.GCNConv):  # type: ignore[misc]
    """`torch_geometric.nn.GCNConv`. Without edge weights, it normalises each graph only once."""

    # propagate_type: (x: Tensor, edge_weight: OptTensor)
    _cached_edge_index: Any

    def forward(self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None) -> Any:
        is_cached = self.normalize and self._cached_edge_index is not None
        if not (
            _serves(self, geometric.GCNConv, edge_index, [x], constant=is_cached)
            and (edge_weight is None or edge_weight.shape == edge_index.shape[1:])
        ):
            return super().forward(x, edge_index, edge_weight)
        shape = x.shape[0], x.shape[0]
        options = x.shape[0], self.improved, self.add_self_loops, self.flow, x.dtype

        def normalised() -> Adjacency:
            edges, weights = gcn_norm(edge_index, None, *options)
            return _adjacency(self, edges, shape, weights)

        edges, weights = edge_index, edge_weight
        if self.normalize and (self.cached or is_cached):
            if not is_cached:
                self._cached_edge_index = gcn_norm(edge_index, edge_weight, *options)
            edges, weights = self._cached_edge_index
            graph = _plain_adjacency(self, edges, shape, constant=True)
        elif self.normalize and edge_weight is None:
            graph = adjacency_of(edge_index, options, normalised)
        else:
            if self.normalize:
                edges, weights = gcn_norm(edge_index, edge_weight, *options)
            key = shape, self.flow, "remaining loops" * (self.normalize and self.add_self_loops)
            graph = adjacency_of(edge_index, key, lambda: _adjacency(self, edges, shape))
        dtype = weights.dtype if weights is not None else x.dtype if self.normalize else None
        features = _linear(self.lin, x)
        features = features.to(torch.promote_types(features.dtype, dtype or features.dtype))
        out = _aggregate(self, graph, features, weights)
        return out if self.bias is None else out + self.bias


class SAGEConv(geometric.SAGEConv):  # type: ignore[misc]
    """`torch_geometric.nn.SAGEConv`."""

    # propagate_type: (x: OptPairTensor)

    def forward(self, x: Any, edge_index: Any, size: Size = None) -> Any:
        pair = [x, x] if isinstance(x, Tensor) else list(x)
        if not _serves(self, geometric.SAGEConv, edge_index, pair) or not (shape := _shape(self, pair, size)):
            return super().forward(x, edge_index, size)
        if self.project:
            pair[0] = self.lin(pair[0]).relu()
        if (out := _aggregate_unsorted(self, edge_index, shape, pair[0])) is None:
            out = _aggregate(self, _plain_adjacency(self, edge_index, shape), pair[0])
        root = _linear(self.lin_r, pair[1]) if self.root_weight and pair[1] is not None else None
        out = _linear(self.lin_l, out, root)
        return F.normalize(out, dim=-1) if self.normalize else out


class GATConv(geometric.GATConv):  # type: ignore[misc]
    """`torch_geometric.nn.GATConv`. Without dropout, its forward pass stores nothing for each edge."""

    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        pair = [x, x] if isinstance(x, Tensor) else list(x)
        if not (
            (edge_attr is None or self.lin_edge is None)
            and return_attention_weights is None
            and type(self.aggr_module) is geometric.aggr.SumAggregation
            and _serves(self, geometric.GATConv, edge_index, pair)
            and (shape := _shape(self, pair, size))
        ):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        def with_loops() -> Adjacency:
            edges = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=min(shape))[0]
            return _adjacency(self, edges, shape)

        if self.add_self_loops:
            graph = adjacency_of(edge_index, (shape, self.flow, "new loops"), with_loops)
        else:
            graph = _plain_adjacency(self, edge_index, shape)
        out = self._attend(graph, self._project(*pair), shape[0])
        out = out.flatten(1) if self.concat else out.mean(1)
        if self.res is not None and pair[1] is not None:
            out = out + self.res(pair[1])
        return out if self.bias is None else out + self.bias

    def _project(self, first: Tensor, second: Tensor | None) -> list[Any]:
        """Each side's features, as [nodes, heads, channels]."""
        layers = (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)
        sizes = self.heads, self.out_channels
        projected = layers[0](first).unflatten(1, sizes)
        if second is first and self.lin is not None:
            return [projected, projected]
        return [projected, None if second is None else layers[1](second).unflatten(1, sizes)]

    def _attend(self, graph: Adjacency, pair: list[Any], rows: int) -> Any:
        sources, targets = pair
        V = (sources * self.att_src).sum(-1)
        U = V.new_zeros(rows, self.heads) if targets is None else (targets * self.att_dst).sum(-1)
        A, X = graph.matrix(V), sources.to(V.dtype)
        slope = guard_scalar(self.negative_slope)  # Dynamo may have made it a symbol.
        softmax = f"S[i,j,h] = softmax(j, leaky_relu(U[i,h] + V[j,h], {slope})) on A"
        weighted_sum = "Y[i,h,k] = S[i,j,h] * X[j,h,k]"
        with torch.autocast(X.device.type, enabled=False):
            if not (self.training and self.dropout):
                return evaluate(f"{softmax}; {weighted_sum}", A=A, U=U, V=V, X=X)
            # It is drawn in the order of the edges, so that a seed drops what it does in the original.
            mask = graph.sort(F.dropout(V.new_ones(A.nnz, self.heads), self.dropout))
            S = evaluate(softmax, A=A, U=U, V=V)
            return evaluate(weighted_sum, S=S.with_values(S.values * mask), X=X)


def convert(model: Model) -> Model:
    """Turns the model's GCN, SAGE and GAT layers into this module's, in place, and returns the model.

    Their parameters stay the same objects. A subclass of one of those layers is left alone.
    """
    ours = {layer.__base__: layer for layer in (GCNConv, SAGEConv, GATConv)}
    for module in model.modules():
        module.__class__ = ours.get(type(module), type(module))
    return model


def _serves(
    layer: Any, base: type, edge_index: Any, features: Sequence[Any], *, constant: bool = False
) -> bool:
    """A captured graph may be replayed with other edges, so only `constant` ones are served under capture."""
    given = [x for x in features if x is not None]
    return (
        _is_dense(edge_index, (torch.int32, torch.int64))
        and edge_index.shape[0] == 2
        and all(_is_dense(x, FLOATS) and x.device == edge_index.device for x in given)
        and edge_index.device.type in ("cpu", "cuda")
        and (constant or arrays.varies(edge_index) or not arrays.is_capturing(edge_index))
        and type(layer.aggr_module) in _REDUCTIONS
        and layer.node_dim in (0, -2)
        and not layer.explain
        and not any(getattr(layer, hooks) for hooks in _HOOKS)
        and all(getattr(type(layer), step) is getattr(base, step) for step in _STEPS)
    )


def _is_dense(tensor: Any, dtypes: Sequence[torch.dtype]) -> bool:
    return (
        isinstance(tensor, Tensor)
        and not isinstance(tensor, EdgeIndex)
        and tensor.layout == torch.strided
        and tensor.dim() == 2
        and tensor.dtype in dtypes
    )


def _shape(layer: Any, pair: Sequence[Tensor | None], size: Size) -> tuple[int, int] | None:
    """The numbers of targets and sources. None if they conflict, which the original reports."""
    sizes = list(size or (None, None))
    if len(pair) != 2 or len(sizes) != 2 or (sources := pair[0]) is None:
        return None
    if layer.flow == "target_to_source" and pair[1] is not sources:  # The original's two code paths disagree.
        return None
    if any(
        x is not None and count is not None and count != x.shape[0]
        for x, count in zip(pair, sizes, strict=True)
    ):
        return None
    targets = sizes[1] if pair[1] is None else pair[1].shape[0]
    return sources.shape[0] if targets is None else targets, sources.shape[0]


def _adjacency(layer: Any, edges: Tensor, shape: tuple[int, int], weights: Tensor | None = None) -> Adjacency:
    source = int(layer.flow == "target_to_source")
    try:
        return Adjacency(edges[1 - source], edges[source], shape, weights)
    except ValueError as error:
        for side, ends, nodes in (
            ("source", edges[source], shape[1]),
            ("target", edges[1 - source], shape[0]),
        ):
            if len(strays := ends[(ends < 0) | (ends >= nodes)]):
                raise IndexError(
                    f"{type(layer).__name__}: edge_index has the {side} node {int(strays[0])}, "
                    f"but there are {nodes} {side} nodes"
                ) from error
        raise


def _plain_adjacency(
    layer: Any, edges: Tensor, shape: tuple[int, int], *, constant: bool = False
) -> Adjacency:
    return adjacency_of(
        edges, (shape, layer.flow, ""), lambda: _adjacency(layer, edges, shape), constant=constant
    )


def _linear(layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """Large float32 products take most of a layer's time, and Opsmith's kernels for them are faster."""
    if (
        not torch.compiler.is_compiling()
        and x.device.type in _FASTER_ON
        and type(layer) is geometric.Linear
        and not compat.has_hooks(layer)
        and type(x) is Tensor
        and type(layer.weight) is torch.nn.Parameter
        and x.dtype == layer.weight.dtype == torch.float32
        and not torch.is_autocast_enabled(x.device.type)
        and len(x) * layer.weight.numel() >= _LARGE_PRODUCT
        and (residual is None or (residual.shape, residual.dtype) == ((len(x), len(layer.weight)), x.dtype))
    ):
        return linear(x, layer.weight, layer.bias, residual=residual)
    return layer(x) if residual is None else layer(x) + residual


def _aggregate(layer: Any, graph: Adjacency, x: Tensor, weights: Tensor | None = None) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # The original's scatter keeps its dtype too.
        return spmm(graph.matrix(x, weights), x, reduce=_REDUCTIONS[type(layer.aggr_module)])


def _aggregate_unsorted(layer: Any, edge_index: Tensor, shape: tuple[int, int], x: Tensor) -> Tensor | None:
    """Sorting a sampled graph would take longer than aggregating over it. Gives None if it must be sorted."""
    reduce = _REDUCTIONS[type(layer.aggr_module)]
    if (
        arrays.varies(edge_index, x)
        or x.device.type not in _FASTER_ON
        or reduce not in ("sum", "mean")
        or x.dtype not in (torch.float32, torch.float64)
        or not 0 < edge_index.shape[1] * x.shape[1] <= _MOST_SCATTERED
        or torch.are_deterministic_algorithms_enabled()
        or core.current_modes()[1]
        or not arrays.may_wait(edge_index)
    ):
        return None
    sources, targets = edge_index.unbind()[:: -1 if layer.flow == "target_to_source" else 1]
    if not is_fresh(edge_index, sources, targets, shape):
        return None
    out: Tensor = _scatter(x, sources, targets, shape[0], "target" if reduce == "mean" else "none")
    return out
