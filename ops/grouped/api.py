"""Products over ragged groups."""

from typing import Any

from opsmith._ops.common.types import Array
from opsmith._runtime.operators import Function, stands_for

_of_rows = Function("grouped_matmul")
_of_terms = Function("_grouped_sums")


def _splits_terms(b: Any) -> bool:
    return len(getattr(b, "shape", ())) == 2


def _main_call(a: Any, b: Any, offsets: Any, **options: Any) -> tuple[str, dict[str, Any]]:
    name = "_grouped_sums" if _splits_terms(b) else "grouped_matmul"
    return name, {"a": a, "b": b, "offsets": offsets, **options}


@stands_for("grouped_matmul", _main_call)
def grouped_matmul(
    a: Array,
    b: Any,
    offsets: Any,
    *,
    out_dtype: object = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """One product for each group, where the int32 `offsets` hold the groups' ends and stay on the device.

    With `a` [T, K] and `b` [G, K, N], group g's rows of `a` are multiplied by `b[g]`, and rows past the last
    end are zeros. With `a` [M, T] and `b` [T, N], the result is [G, M, N], and each matrix sums one group.
    """
    function = _of_terms if _splits_terms(b) else _of_rows
    result: Array = function(a, b, offsets, out_dtype, out=out, kernel=kernel)
    return result
