"""Quantising, and the layers' calls on quantised weights or with quantised results."""

from typing import Any

from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.operators import Function, stands_for

from .tensor import Block, Quantized, sizes_of

_quantize = Function("quantize")
_layer = Function("_quantized_linear")
_quantizing = Function("_quantizing_matmul")


def _quantize_call(
    tensor: Any, dtype: object, *, block: Block = (1, 128), symmetric: bool | None = None, **others: Any
) -> tuple[str, dict[str, Any]]:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    return "quantize", {
        "x": tensor.detach() if getattr(tensor, "requires_grad", False) else tensor,
        "format": name,
        "block": sizes_of(block, getattr(tensor, "shape", ())),
        "symmetric": name != "int4" if symmetric is None else symmetric,
        "kernel": others.get("kernel"),
    }


@stands_for("quantize", _quantize_call)
def quantize(
    tensor: Any,
    dtype: object,
    *,
    block: Block = (1, 128),
    symmetric: bool | None = None,
    out: Quantized | None = None,
    kernel: str | None = None,
) -> Quantized:
    """Rounds to "int4", "int8", "float8_e4m3fn" or "float8_e5m2", with a float32 scale for each block.

    `block` has the rows and columns that share a scale, and None in it is the whole dimension. Unless it is
    `symmetric`, which by default all but int4 are, each block also has a zero point. No gradient passes.
    """
    _, given = _quantize_call(tensor, dtype, block=block, symmetric=symmetric, kernel=kernel)
    shape = tuple(getattr(tensor, "shape", ()))
    if out is not None:
        if (out.shape, out.block, out.zeros is None) != (shape, given["block"], given["symmetric"]):
            raise ValueError(f"quantize: out is {out}, whose shape, block or zero points don't fit this call")
        given |= {"values": out.values, "scales": out.scales, "zeros": out.zeros}
    values, scales, zeros = _quantize(**given)
    return out or Quantized(
        values, scales, None if given["symmetric"] else zeros, shape, given["block"], tensor.dtype
    )


def parts_of(weight: Quantized) -> dict[str, Any]:
    return {name: getattr(weight, name) for name in ("values", "scales", "shape", "block", "zeros")}


def linear(x: Any, weight: Quantized, *epilogue: Any, out: Any = None, kernel: str | None = None) -> Any:
    """`epilogue` is the factor, bias, activation, residual and `out_dtype`, or a start of them."""
    parts = weight.values, weight.scales, weight.shape, weight.block, weight.zeros
    return _layer(x, *parts, None, None, *epilogue, out=out, kernel=kernel)


def product(a: Any, b: Any, dtype: object, **others: Any) -> Quantized:
    """`others` are those of `_quantizing_matmul`. The dimensions of `a` before its last become the rows."""
    *leading, depth = a.shape
    rows, scale = a if len(leading) == 1 else a.reshape(-1, depth), others.get("scale_a")
    if len(leading) > 1 and scale is not None and list(scale.shape[:-1]) == leading:
        others["scale_a"] = scale.reshape(-1, scale.shape[-1])
    values, scales = _quantizing(rows, b, dtype if isinstance(dtype, str) else dtype_name(dtype), **others)
    if len(leading) > 1:
        values, scales = (each.reshape(*leading, each.shape[1]) for each in (values, scales))
    dense_dtype = "bfloat16" if scale is not None else a.dtype
    return Quantized(values, scales, None, tuple(values.shape), (1, 128), dense_dtype)
