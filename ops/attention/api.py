"""Softmax and attention over a sparse matrix's entries."""

from typing import Any

from opsmith._ops.common.types import Array
from opsmith._runtime.operators import Function, stands_for
from opsmith.sparse._matrix import Matrix

_softmax = Function("sparse_softmax")
_attention = Function("sparse_attention")


@stands_for("sparse_softmax")
def softmax(A: Matrix, *, kernel: str | None = None) -> Matrix:
    """The softmax of each row's entries, as a matrix that shares the pattern of `A`.

    A row whose entries are all -inf gives zeros.
    """
    values = _softmax(A, kernel=kernel)
    return A.with_values(values)


@stands_for("sparse_attention")
def attention(
    q: Array,
    k: Any,
    v: Any,
    mask: Matrix,
    *,
    scale: float | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`softmax(scale * q @ k.mT) @ v`, where query `i` sees key `j` only if `mask` has an entry at (i, j).

    `q`, `k` and `v` are [batch, heads, length, dim]. The mask's values play no part. `scale`
    defaults to 1 / sqrt(dim). A query that sees no key gives zeros.
    """
    result: Array = _attention(q, k, v, mask, scale, out=out, kernel=kernel)
    return result
