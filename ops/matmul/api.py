"""The matmul family."""

from typing import Any

from opsmith._ops.common.types import Activation, Array, Precision
from opsmith._runtime.operators import Function

_matmul = Function("matmul")
_addmm = Function("addmm")
_linear = Function("linear")
_gated_linear = Function("gated_linear")
_scaled_matmul = Function("scaled_matmul")


def matmul(
    a: Array,
    b: Any,
    *,
    out_dtype: object = None,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`a @ b`, as `torch.matmul` defines it, except that int8 gives int32.

    `out_dtype` may be float32 for half-precision inputs. `precision` is the least accuracy allowed; None is
    "highest", except that PyTorch tensors follow PyTorch's `fp32_precision`. `kernel` forces a kernel or a
    family, which runs or raises `Unsupported`.
    """
    result: Array = _matmul(a, b, out_dtype, precision, out=out, kernel=kernel)
    return result


def addmm(
    c: Array,
    a: Any,
    b: Any,
    *,
    beta: complex = 1,
    alpha: complex = 1,
    out_dtype: object = None,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`beta * c + alpha * (a @ b)`, at any batch rank. `c` isn't read if `beta` is 0, and may be `out`."""
    result: Array = _addmm(c, a, b, beta, alpha, out_dtype, precision, out=out, kernel=kernel)
    return result


def linear(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    activation: Activation | None = None,
    residual: Any = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`activation(x @ weight.T + bias) + residual`. `residual` may be `out`."""
    result: Array = _linear(
        x, weight, bias, activation, residual, out_dtype, precision, out=out, kernel=kernel
    )
    return result


def gated_linear(
    x: Array,
    gate_weight: Any,
    up_weight: Any,
    *,
    activation: Activation = "silu",
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`: SwiGLU with "silu", GeGLU with "gelu"."""
    result: Array = _gated_linear(x, gate_weight, up_weight, activation, out=out, kernel=kernel)
    return result


def scaled_matmul(
    a: Array,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    bias: Any = None,
    out_dtype: object = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`(scale_a * a) @ (scale_b * b) + bias`, for fp8 or int8 matrices. `out_dtype` defaults to bfloat16.

    Each scale is float32 and holds one value, or one for each row of `a` or each column of `b`.
    """
    result: Array = _scaled_matmul(a, b, scale_a, scale_b, bias, out_dtype, out=out, kernel=kernel)
    return result
