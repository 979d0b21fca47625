"""The fused operators in a call that needs a gradient.

ReLU's and the sigmoid's slopes follow from their results. Any other activation, or one that a residual or a
gate hides, needs its input. A layer has a variant that gives that too; elsewhere the activation is a second
pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsmith._epilogue import ACTIVATIONS
from opsmith._torch.autograd import Run, Slope, record_call
from opsmith._torch.library import VARIANTS, Registered, registered
from opsmith._torch.shapes import describe
from opsmith._torch.signature import Arguments

_SLOPES: dict[str, Slope] = {
    "relu": lambda grad, out: torch.ops.aten.threshold_backward(grad, out, 0),
    "sigmoid": torch.ops.aten.sigmoid_backward,
}


def record(entry: Registered, arguments: Arguments, run: Run) -> Any:
    """Runs a call that needs a gradient."""
    if entry.built_in and entry.name == "gated_linear":
        return (_by_variant if _has_variant(entry, arguments) else record_call)(entry, arguments, run)
    if not entry.built_in or "activation" not in arguments or entry.name in VARIANTS.values():
        return record_call(entry, arguments, run)
    activate, residual = _activation(entry, arguments), arguments.get("residual")
    if arguments["activation"] in _SLOPES and residual is None:
        return record_call(entry, arguments, run, _SLOPES[arguments["activation"]])
    if _has_variant(entry, arguments):
        result = _by_variant(entry, arguments, run)
        if residual is not None and not _alike(residual, result):
            describe(entry, arguments)
        return result if residual is None else result + residual
    bare = {name: value for name, value in arguments.items() if name not in ("activation", "residual")}
    before = record_call(entry, bare, run)
    # PyTorch's own operators take more than this one does, so it is asked about anything unusual.
    if not before.is_floating_point() or not (residual is None or _alike(residual, before)):
        describe(entry, arguments)
    return activate(before) if residual is None else activate(before) + residual


def _has_variant(entry: Registered, arguments: Arguments) -> bool:
    """A kernel that is asked for by name serves the ordinary operator."""
    return entry.name in VARIANTS and not arguments.keys() & {"kernel", "out_dtype"}


def _by_variant(entry: Registered, arguments: Arguments, run: Run) -> Tensor:
    taken = {name: value for name, value in arguments.items() if name != "residual"}
    try:
        result: Tensor = record_call(registered(VARIANTS[entry.name]), taken, run)[0]
    except (TypeError, ValueError):
        describe(entry, arguments)  # to have the error name the operator that was called
        raise
    return result


def _activation(entry: Registered, arguments: Arguments) -> Callable[[Tensor], Tensor]:
    if not isinstance(name := arguments["activation"], str) or name not in ACTIVATIONS:
        describe(entry, arguments)
    return ACTIVATIONS[name]


def _alike(first: Tensor, second: Tensor) -> bool:
    return (first.shape, first.dtype) == (second.shape, second.dtype)
