"""The spec of aggregation over edges. Sizes are given as nodes, edges and width."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opsmith.spec import Case, ErrorScale, Operand, Spec, tensor

from . import autograd


def _divided_by_degree(x: Tensor, ends: Tensor) -> Tensor:
    degrees = ends.new_zeros(len(x)).index_add(0, ends, torch.ones_like(ends))
    return x / degrees.clamp(min=1)[:, None]


def aggregate(x: Tensor, sources: Tensor, targets: Tensor, rows: int, mean_by: str = "none") -> Tensor:
    sources, targets = sources.long(), targets.long()
    x = _divided_by_degree(x, sources) if mean_by == "source" else x
    sums = x.new_zeros(rows, x.shape[1]).index_add(0, targets, x[sources])
    return _divided_by_degree(sums, targets) if mean_by == "target" else sums


def error_scale(x: Tensor, sources: Tensor, targets: Tensor, rows: int, mean_by: str = "none") -> ErrorScale:
    most_edges = int(targets.long().bincount(minlength=1).max())
    return ErrorScale(aggregate(x.abs(), sources, targets, rows, mean_by), most_edges + 1)


def graph(nodes: int, edges: int, width: int, rows: int | None = None, dtype: str = "int64") -> Case:
    rows, ends = nodes if rows is None else rows, tensor(edges, dtype=dtype)
    sources, targets = (ends.indices_into(count) if edges else ends for count in (nodes, rows))
    return Case(x=tensor(nodes, width), sources=sources, targets=targets, rows=rows)


def cases() -> Iterator[Case]:
    for mean_by in ("none", "source", "target"):
        yield graph(23, 90, 70, rows=14).replace(mean_by=mean_by)
        yield graph(9, 40, 5, rows=31, dtype="int32").replace(mean_by=mean_by)
    yield from (graph(*sizes).replace(mean_by="target") for sizes in ((7, 0, 3), (7, 9, 0), (0, 0, 3)))
    # Hundreds of equal terms would drift past the bound, as they do in PyTorch's own `index_add`.
    yield graph(200, 600, 1, rows=1).replace(mean_by="target")
    usual = graph(23, 90, 12)
    for layout in (Operand.transposed, Operand.sliced, Operand.offset):
        yield usual.replace(x=layout(tensor(23, 12)), out=layout(tensor(23, 12)))
    yield usual.replace(sources=usual.given["sources"].sliced(2), targets=usual.given["targets"].sliced(3))


_aggregate = Spec(
    aggregate,
    list(cases()),
    (torch.float32, torch.float64),
    backward=autograd.of_aggregate,
    error_scale=error_scale,
    from_sizes=graph,
    benchmarks=[graph(140_000, 165_000, 256).only(device="cuda"), graph(1000, 2000, 64).only(device="cpu")],
)
