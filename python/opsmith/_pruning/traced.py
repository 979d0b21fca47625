"""A pruned layer as Dynamo traces it."""

from typing import Any

import torch

from opsmith._pruning.forms import Frozen, Live, Mask
from opsmith._torch.sparse import slots_of

# These call the engine, or wait for the GPU.
for _owner, _method in ((Mask, "prepare"), (Live, "frozen"), (Frozen, "to")):
    setattr(_owner, _method, torch.compiler.disable(getattr(_owner, _method)))


def linear(
    x: Any,
    W: Any,
    bias: Any,
    activation: str | None,
    residual: Any,
    precision: str | None,
    kernel: str | None,
) -> Any:
    ours, form, epilogue = torch.ops.opsmith, W._form, (bias, activation, residual)
    pattern = slots_of("W", form.pattern).values()
    if kernel is None and isinstance(form, Live):
        weight = form.weight
        if not (weight.requires_grad and torch.is_grad_enabled() and form.choices.went_dense):
            return ours.masked_linear(x, weight, *pattern, *epilogue, precision)
        return ours.linear(x, form.to_dense(), *epilogue, None, precision)
    if kernel is None and form.choices.went_dense and "dense" in form.held:
        return ours.linear(x, form.held["dense"], *epilogue, None, precision)
    return ours.sparse_linear(x, *pattern, form.as_sparse().values, *epilogue, precision, kernel)
