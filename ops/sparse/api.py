"""The products of a sparse matrix with dense ones."""

from typing import Any, Literal

from opsmith._ops.common.types import Array
from opsmith._runtime.operators import Function
from opsmith.sparse._matrix import Matrix

Reduce = Literal["sum", "mean", "max", "min", "amax", "amin"]

_spmm = Function("spmm")
_sddmm = Function("sddmm")


def spmm(
    A: Matrix, x: Array, *, reduce: Reduce = "sum", out: Array | None = None, kernel: str | None = None
) -> Array:
    """`A @ x`, or the mean, maximum or minimum of each row's terms, as `torch.sparse.mm` defines them.

    Only stored entries take part, and a row without any gives zeros.
    """
    result: Array = _spmm(A, x, reduce, out=out, kernel=kernel)
    return result


def sddmm(A: Matrix, x: Any, y: Any, *, kernel: str | None = None) -> Matrix:
    """`x @ y` at the entries of `A`, whose pattern the result shares and whose values play no part."""
    values = _sddmm(A, x, y, kernel=kernel)
    return A.with_values(values)
