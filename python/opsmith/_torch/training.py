"""The training variants of the fused operators, which keep what their backward needs.

ReLU's and the sigmoid's slopes follow from their results, so those stay fused. Any other activation, or one
that a residual or a gate hides, needs its input: there the bias is fused, and the rest is a second pass.
"""

from typing import Any

import torch
from torch import Tensor

from opsmith._epilogue import ACTIVATIONS
from opsmith._torch.autograd import Slope, backward_of, record_call
from opsmith._torch.library import Registered, registered
from opsmith._torch.shapes import describe
from opsmith._torch.signature import Arguments

_SLOPES: dict[str, Slope] = {
    "relu": lambda grad, out: torch.ops.aten.threshold_backward(grad, out, 0),
    "sigmoid": torch.ops.aten.sigmoid_backward,
}


def has_gradient(entry: Registered) -> bool:
    return _is_gated(entry) or backward_of(entry) is not None


def record(entry: Registered, arguments: Arguments) -> Any:
    """Runs a call that needs a gradient."""
    if _is_gated(entry):
        return _gated(entry, arguments)
    if not entry.built_in or "activation" not in arguments:
        return record_call(entry, arguments)
    if arguments["activation"] in _SLOPES and "residual" not in arguments:
        return record_call(entry, arguments, _SLOPES[arguments["activation"]])
    describe(entry, arguments)  # PyTorch's own operators would take more than this one does
    activate, residual = ACTIVATIONS[arguments.pop("activation")], arguments.pop("residual", None)
    result = activate(entry(arguments))
    return result if residual is None else result + residual


def _is_gated(entry: Registered) -> bool:
    return entry.built_in and entry.name == "gated_linear"


def _gated(entry: Registered, arguments: Arguments) -> Tensor:
    describe(entry, arguments)
    shared = {name: arguments[name] for name in ("x", "kernel") if name in arguments}
    linear = registered("linear")
    gate, up = (linear(shared | {"weight": arguments[name]}) for name in ("gate_weight", "up_weight"))
    result: Tensor = ACTIVATIONS[arguments.get("activation", "silu")](gate) * up
    return result
