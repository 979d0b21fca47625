"""A sparse matrix as a container of tensors, so that a tracer doesn't take one for a constant."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opsmith._torch import compat
from opsmith.sparse._matrix import Matrix, csr
from opsmith.sparse._sources import Learnt
from opsmith.sparse._traced import TracedStructure

_NAMES = "indptr", "indices", "values"


def register() -> None:
    compat.register_pytree_node(
        Matrix,
        _flatten,
        _unflatten,
        serialized_type_name="opsmith.sparse.Matrix",
        to_dumpable_context=list,
        from_dumpable_context=tuple,
        flatten_with_keys_fn=_flatten_with_keys,
    )
    torch.serialization.add_safe_globals([csr])  # An exported program is saved with its example inputs.


def from_tensors(indptr: Any, indices: Any, values: Any, shape: tuple[int, int]) -> Matrix:
    """It checks nothing until it is used, since a tracer may put anything in place of the tensors."""
    matrix = Matrix.__new__(Matrix)
    matrix._structure, matrix._values, matrix._source = TracedStructure(indptr, indices, shape), values, None
    return matrix


def _flatten(matrix: Matrix) -> tuple[list[Any], Any]:
    """A matrix that three tensors can't rebuild stays whole, and a trace that took it refuses any other."""
    structure = matrix._structure
    if isinstance(matrix._source, Learnt):
        return [], matrix
    if isinstance(structure, TracedStructure):
        return [*structure.torch_indices, matrix.values], matrix.shape
    if not isinstance(matrix._values, Tensor):
        return [], matrix
    return [matrix.indptr, matrix.indices, matrix.values], matrix.shape


def _flatten_with_keys(matrix: Matrix) -> tuple[list[tuple[Any, Any]], Any]:
    leaves, context = _flatten(matrix)
    return list(zip(map(compat.GetAttrKey, _NAMES), leaves, strict=False)), context


def _unflatten(leaves: Iterable[Any], context: Any) -> Matrix:
    if isinstance(context, Matrix):
        return context
    indptr, indices, values = leaves
    return from_tensors(indptr, indices, values, context)
