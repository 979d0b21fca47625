"""Which of PyTorch's own operators ours can stand for. Arguments may be tensors, or a graph's nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._runtime.frameworks import dtype_name
from opsmith._torch.signature import Arguments

aten = torch.ops.aten

#: Each with the ranks of its two factors.
PRODUCTS = {
    aten.mm: (2, 2),
    aten.bmm: (3, 3),
    aten.mv: (2, 1),
    aten.dot: (1, 1),
    aten.addmm: (2, 2),
    aten.baddbmm: (3, 3),
    aten.addmv: (2, 1),
}
#: These write over their first argument. Only eager code has them.
IN_PLACE = {aten.addmm_: (2, 2), aten.baddbmm_: (3, 3), aten.addmv_: (2, 1)}
PRODUCTS |= IN_PLACE
CONVOLUTIONS = (aten.convolution, aten.convolution_backward)
_PLAIN = (Tensor, torch.nn.Parameter)


def is_candidate(target: object) -> bool:
    packet = getattr(target, "overloadpacket", None)
    return packet in PRODUCTS or packet in CONVOLUTIONS


def by_name(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    names = (argument.name for argument in target._schema.arguments)
    return {
        name: x for name, x in (dict(zip(names, args, strict=False)) | dict(kwargs)).items() if x is not None
    }


def objection(target: Any, values: Arguments) -> str:
    """Why a candidate is left to PyTorch whatever our kernels say, given its arguments' values by name."""
    tensors = [value for value in values.values() if isinstance(value, Tensor)]
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return "a tensor isn't dense"
    if (device := tensors[0].device.type) not in ("cpu", "cuda"):
        return f"its tensors are on {device}"
    if not ((dtype := tensors[0].dtype).is_floating_point or dtype.is_complex):
        return f"{dtype_name(dtype)} isn't a floating-point dtype"
    if values.get("transposed"):
        return "it is a transposed convolution"
    if "weight" in values and any(map(_is_empty, (values["input"], values["weight"]))):
        return "a tensor is empty"  # PyTorch has shapes and errors of its own for these
    if ranks := PRODUCTS.get(target.overloadpacket):
        # Ours would broadcast where PyTorch's raises.
        operands = product_arguments(values)
        a, b = operands["a"], operands["b"]
        if (a.dim(), b.dim()) != ranks or (ranks == (3, 3) and a.shape[0] != b.shape[0]):
            return "its operands' shapes don't fit"
    return ""


def _is_empty(tensor: Tensor) -> bool:
    """A size that is a symbol is at least 2."""
    return any(isinstance(size, int) and size == 0 for size in tensor.shape)


def product_arguments(named: Arguments) -> Arguments:
    """Those of `addmm` if they include `c`, and otherwise of `matmul`."""
    options = {name: named[name] for name in ("alpha", "beta", "out_dtype") if name in named}
    operands = [value for name, value in named.items() if name not in options and name != "out"]
    return dict(zip(("c", "a", "b")[-len(operands) :], operands, strict=True)) | options


def window(named: Arguments) -> Arguments:
    return {name: named[name] for name in ("stride", "padding", "dilation", "groups")}


def convolution_gradients(
    named: Arguments, shape_of: Callable[[Any], Sequence[Any]]
) -> dict[int, tuple[str, Arguments]]:
    """The calls that make `convolution_backward`'s first two results, by their places, if they are wanted."""
    x, weight, shared = (
        named["input"],
        named["weight"],
        {"grad_output": named["grad_output"], **window(named)},
    )
    calls = {}
    if named["output_mask"][0]:
        calls[0] = "conv_grad_input", {"input_shape": shape_of(x), "weight": weight, **shared}
    if named["output_mask"][1]:
        calls[1] = "conv_grad_weight", {"x": x, "weight_shape": shape_of(weight), **shared}
    return calls


def all_plain(values: Arguments) -> bool:
    return all(type(value) in _PLAIN for value in values.values() if isinstance(value, Tensor))


def summary(values: Mapping[str, Any]) -> str:
    """As in `a=bfloat16[8,64] b=bfloat16[64,32]`."""
    return " ".join(
        f"{name}={dtype_name(x.dtype)}[{','.join(map(str, x.shape))}]"
        for name, x in values.items()
        if isinstance(x, Tensor) and not x.is_nested
    )
