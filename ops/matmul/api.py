"""The matmul family."""

from typing import Any

from opsmith._ops.common.types import Activation, Array, Precision
from opsmith._ops.quantized import api as quantized
from opsmith._ops.quantized.tensor import Quantized
from opsmith._runtime.operators import Function, stands_for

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


def _linear_call(x: Any, weight: Any, bias: Any = None, **options: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(weight, Quantized):
        options.pop("precision", None)
        return "_quantized_linear", {"x": x, **quantized.parts_of(weight), "bias": bias, **options}
    return "linear", {"x": x, "weight": weight, "bias": bias, **options}


@stands_for("linear", _linear_call)
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Activation | None = None,
    residual: Any = None,
    out_dtype: object = None,
    precision: Precision | None = None,
    quantize: object = None,
    out: Any = None,
    kernel: str | None = None,
) -> Any:
    """`activation(x @ weight.T + bias) + residual`. `residual` may be `out`, and `weight` may be `Quantized`.

    With `quantize`, which is int8 or an fp8 dtype, the result is `Quantized` in blocks of 1 × 128.
    """
    if quantize is not None:
        _refuse_with_quantize(out=out, out_dtype=out_dtype)
        if isinstance(weight, Quantized) or residual is not None:
            result = linear(x, weight, bias, activation=activation, residual=residual, kernel=kernel)
            return quantized.quantize(result, quantize)
        return quantized.product(x, weight.T, quantize, bias=bias, activation=activation, kernel=kernel)
    if isinstance(weight, Quantized):
        return quantized.linear(
            x, weight, None, bias, activation, residual, out_dtype, out=out, kernel=kernel
        )
    return _linear(x, weight, bias, activation, residual, out_dtype, precision, out=out, kernel=kernel)


def _gated_call(x: Any, gate_weight: Any, up_weight: Any, **options: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(gate_weight, Quantized):
        return _linear_call(x, gate_weight, **{"activation": "silu", **options})
    return "gated_linear", {"x": x, "gate_weight": gate_weight, "up_weight": up_weight, **options}


@stands_for("gated_linear", _gated_call)
def gated_linear(
    x: Any,
    gate_weight: Any,
    up_weight: Any,
    *,
    activation: Activation = "silu",
    quantize: object = None,
    out: Any = None,
    kernel: str | None = None,
) -> Any:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`: SwiGLU with "silu", GeGLU with "gelu".

    Both weights may be `Quantized`, and `quantize` is as in `linear`.
    """
    if quantize is not None:
        _refuse_with_quantize(out=out)
    if isinstance(gate_weight, Quantized) or isinstance(up_weight, Quantized):
        if type(gate_weight) is not type(up_weight) or gate_weight.shape != up_weight.shape:
            raise ValueError("gated_linear: if either weight is Quantized, both must be, with one shape")
        gate = quantized.linear(x, gate_weight, None, None, activation, kernel=kernel)
        result = quantized.linear(x, up_weight, gate, out=out, kernel=kernel)
        return result if quantize is None else quantized.quantize(result, quantize)
    if quantize is not None:
        return quantized.product(
            x, gate_weight.T, quantize, up=up_weight.T, activation=activation, kernel=kernel
        )
    return _gated_linear(x, gate_weight, up_weight, activation, out=out, kernel=kernel)


def scaled_matmul(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    *,
    bias: Any = None,
    out_dtype: object = None,
    quantize: object = None,
    out: Any = None,
    kernel: str | None = None,
) -> Any:
    """`(scale_a * a) @ (scale_b * b) + bias`, for fp8 or int8 matrices. `out_dtype` defaults to bfloat16.

    Each scale is float32 and holds one value, or one for each row of `a` or each column of `b`. For blocks,
    they are [M, K/128] and [K/128, N/128], rounded up. `quantize` is as in `linear`.
    """
    if quantize is not None:
        _refuse_with_quantize(out=out, out_dtype=out_dtype)
        return quantized.product(a, b, quantize, scale_a=scale_a, scale_b=scale_b, bias=bias, kernel=kernel)
    return _scaled_matmul(a, b, scale_a, scale_b, bias, out_dtype, out=out, kernel=kernel)


def _refuse_with_quantize(**others: object) -> None:
    for name, value in others.items():
        if value is not None:
            raise ValueError(f"quantize makes a new Quantized, so it can't be combined with {name}")
