"""A sparse matrix crosses the dispatcher as its index tensors, its width and its values.

So a graph takes any matrix of the same sizes. The engine knows a pattern's own index tensors by their
addresses, and finds its prepared formats again at no cost.
"""

import functools
from typing import Any

import numpy
from torch import Tensor

from opsmith._runtime.native import core
from opsmith.sparse._matrix import Matrix
from opsmith.sparse._structure import Structure, pattern_of

#: What follows a prepared parameter's name in the schema, and its type.
PATTERN_SLOTS = {"_indptr": "Tensor", "_indices": "Tensor", "_columns": "SymInt"}


def slots_of(name: str, matrix: Matrix) -> dict[str, Any]:
    return slots_of_structure(name, matrix._structure)


def slots_of_structure(name: str, structure: Structure) -> dict[str, Any]:
    indptr, indices = structure.torch_indices or structure.make_torch_indices()
    return {f"{name}_indptr": indptr, f"{name}_indices": indices, f"{name}_columns": structure.shape[1]}


def pattern_from(indptr: Tensor, indices: Tensor, columns: int) -> core.Pattern:
    return pattern_of(indptr, indices, max(indptr.numel() - 1, 0), columns)


@functools.lru_cache(maxsize=2)
def pattern_of_sizes(rows: int, columns: int, entries: int) -> core.Pattern:
    """Any one, on the host, for an operator to describe a call with."""
    indptr = numpy.linspace(0, entries, rows + 1).astype(numpy.int32)
    return core.Pattern.from_csr(indptr, numpy.zeros(entries, numpy.int32), rows, columns)
