"""The rules that layers with a fused bias, activation and residual share.

The gradients of ReLU and the sigmoid follow from their outputs. Any other activation, or one with a residual
after it, needs its input: the operator saves that as `sums` if it can, and otherwise takes a second pass.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.common.epilogue import ACTIVATIONS
from opsmith._torch.autograd import Backward, Recorder, backward_of
from opsmith._torch.signature import Arguments

aten, opsmith_ops = torch.ops.aten, torch.ops.opsmith

Gradients = dict[str, Tensor]
#: A sparse matrix's `indptr`, `indices` and number of columns, as `torch.ops.opsmith` takes them.
Pattern = tuple[Tensor, Tensor, int]

_FROM_RESULT: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, out: aten.threshold_backward(grad, out, 0),
    "sigmoid": aten.sigmoid_backward,
}


def activation_gradient(grad: Tensor, value: Tensor, activation: str | None) -> Tensor:
    """Returns the gradient of the activation's input `value`, given that of its output."""
    if activation in _FROM_RESULT:
        return _FROM_RESULT[activation](grad, value if activation == "relu" else value.sigmoid())
    if activation == "silu" and torch.is_grad_enabled():  # PyTorch's one kernel has no derivative
        return grad * value.sigmoid() * (1 + value * (-value).sigmoid())
    if activation == "silu":
        grad = aten.silu_backward(grad, value)
    elif activation:
        grad = aten.gelu_backward(grad, value, approximate="tanh" if activation == "gelu_tanh" else "none")
    return grad


def can_save(recorder: Recorder, arguments: Arguments) -> bool:
    """A kernel that is asked for by name may not be one that saves."""
    return bool(recorder.entry.saving) and not arguments.keys() & {"kernel", "out_dtype"}


def forward_with_epilogue(recorder: Recorder, arguments: Arguments) -> Any:
    """Records a call whose backward function expects the gradient of the activation's input."""
    activation, residual = arguments.get("activation"), arguments.get("residual")
    if activation is None:
        return recorder.call(arguments)
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        recorder.validate(arguments)
    if activation in _FROM_RESULT and residual is None:
        return recorder.call(arguments, _through_result(backward_of(recorder.entry), activation))
    saves = can_save(recorder, arguments)
    later = ("residual",) if saves else ("residual", "activation")
    fused = {name: value for name, value in arguments.items() if name not in later}
    result = recorder.call_saving(fused) if saves else recorder.call(fused)
    # PyTorch's addition accepts more than the fused operator does, so unusual arguments are validated.
    is_usual = residual is None or (residual.shape, residual.dtype) == (result.shape, result.dtype)
    if not (is_usual and result.is_floating_point()):
        recorder.validate(arguments)
    result = result if saves else ACTIVATIONS[activation](result)
    return result if residual is None else result + residual


@functools.cache
def _through_result(backward: Backward, activation: str) -> Backward:
    def function(grad: Tensor, out: Tensor, **arguments: Any) -> Any:
        return backward.function(_FROM_RESULT[activation](grad, out), **arguments)

    return replace(backward, function=function, names=backward.names | {"out"})


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Inserts dimensions of size 1 after `vmap`'s, so that the others still broadcast from the right."""
    return x[(slice(None), *[None] * (rank - x.dim()))]


def batch_rows(arguments: Arguments, batched: Collection[str]) -> Arguments | None:
    """The `vmap` rule of a layer, whose input may have any leading dimensions."""
    has_vector = any(arguments[name].dim() < 2 for name in arguments.keys() & {"weight", "gate_weight"})
    if "x" not in batched or not set(batched) <= {"x", "bias", "residual"} or has_vector:
        return None
    return arguments | {name: with_rank(arguments[name], arguments["x"].dim()) for name in batched}


def coordinates(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """Returns each entry's row and column."""
    indptr, indices, _ = pattern
    return torch.repeat_interleave(indptr.diff().long(), output_size=indices.shape[0]), indices
