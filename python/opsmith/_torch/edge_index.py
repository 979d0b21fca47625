"""Sparse matrices from an `edge_index`, kept with it so that a model's layers and steps share them."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from opsmith._runtime import arrays
from opsmith.sparse._matrix import Matrix, coo_structures

_FRESH_CALLS = 32  #: as for a matrix's costlier formats


class Adjacency:
    """A row for each target node and a column for each source. Duplicate edges stay separate."""

    def __init__(
        self, targets: Tensor, sources: Tensor, shape: tuple[int, int], weights: Tensor | None = None
    ) -> None:
        self._reordering, self._structure = coo_structures(targets, sources, shape)
        self._weights = weights

    def sort(self, per_edge: Tensor) -> Tensor:
        """Permutes values from the order of the edges into that of the matrix's entries."""
        result: Tensor = self._reordering.reorder(per_edge)
        return result

    def matrix(self, like: Tensor, weights: Tensor | None = None) -> Matrix:
        """The values are `weights`, or else the graph's own, or else ones. They have the dtype of `like`."""
        weights = self._weights if weights is None else weights
        if weights is None:
            return Matrix(self._structure, like.new_ones(1).expand(self._structure.nnz))
        return Matrix(self._structure, self.sort(weights).to(like.dtype))


@dataclass
class _Kept:
    edges: Tensor  #: a copy, since `.data`, NumPy or a graph's replay can change a tensor unnoticed
    version: int | None
    made: dict[Hashable, Adjacency] = field(default_factory=dict)


_kept: dict[int, _Kept] = {}  # by the id of a live edge_index


def adjacency_of(
    edge_index: Tensor, key: Hashable, make: Callable[[], Adjacency], *, constant: bool = False
) -> Adjacency:
    """Calls `make` once for each key, for as long as `edge_index` lives and holds the same edges.

    Comparing the edges waits for a GPU. That is skipped if they are `constant`.
    """
    if arrays.varies(edge_index) or not (constant or arrays.may_wait(edge_index)):
        return make()
    version = None if edge_index.is_inference() else edge_index._version
    with arrays.outside_inference_mode():
        if (kept := _kept.get(id(edge_index))) is None:
            weakref.finalize(edge_index, _kept.pop, id(edge_index), None)
        if kept is None or kept.version != version or not (constant or _holds(edge_index, kept.edges)):
            kept = _kept[id(edge_index)] = _Kept(edge_index.clone(), version)
        if key not in kept.made:
            kept.made[key] = make()
        return kept.made[key]


def _holds(edge_index: Tensor, edges: Tensor) -> bool:
    return edge_index.device == edges.device and torch.equal(edge_index, edges)


@dataclass
class _Seen:
    version: int | None
    shape: tuple[int, int]
    calls: int = 0


_seen: dict[int, _Seen] = {}  # by the id of a live edge_index


def is_fresh(edge_index: Tensor, sources: Tensor, targets: Tensor, shape: tuple[int, int]) -> bool:
    """Counts a call, and says whether the edges have had too few to be worth sorting.

    The first call waits for a GPU to check their range. Bad ones aren't fresh, so sorting names the fault.
    """
    version = None if edge_index.is_inference() else edge_index._version
    if (seen := _seen.get(id(edge_index))) is None:
        weakref.finalize(edge_index, _seen.pop, id(edge_index), None)
    if seen is None or (seen.version, seen.shape) != (version, shape):
        seen = _seen[id(edge_index)] = _Seen(version, shape)
        least, *largest = torch.stack([edge_index.min(), targets.max(), sources.max()]).tolist()
        if least < 0 or any(index >= size for index, size in zip(largest, shape, strict=True)):
            seen.calls = _FRESH_CALLS
    seen.calls += 1
    return seen.calls <= _FRESH_CALLS
