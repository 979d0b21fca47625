"""The gradients of a pruned layer. Autograd sums each over the dimensions that were broadcast."""

import math
from collections.abc import Collection
from typing import Any

from torch import Tensor

from opsmith._ops.common.autograd import (
    Gradients,
    Pattern,
    batch_rows,
    coordinates,
    forward_with_epilogue,
    opsmith_ops,
)
from opsmith._torch.operator import Rules


def of_layer(
    grad: Tensor, x: Tensor, W: Pattern, W_values: Tensor, needs: Collection[str], precision: Any = None
) -> Gradients:
    """`grad` is the gradient of the activation's input."""
    rows = math.prod(x.shape[:-1])
    flat = grad.reshape(rows, grad.shape[-1])
    found = {"bias": grad, "residual": grad}
    if "x" in needs:
        found["x"] = opsmith_ops._sparse_linear_transposed(flat, *W, W_values, precision).view(x.shape)
    if "W_values" in needs:
        found["W_values"] = opsmith_ops.sddmm(*W, flat.T, x.reshape(rows, x.shape[-1]))
    return found


def of_masked_layer(
    grad: Tensor, x: Tensor, weight: Tensor, W: Pattern, needs: Collection[str], precision: Any = None
) -> Gradients:
    """The pruned elements of the weight get zeros."""
    entries = coordinates(W)
    wanted = {"W_values" if name == "weight" else name for name in needs}
    found = of_layer(grad, x, W, weight[entries], wanted, precision)
    if "weight" in needs:
        found["weight"] = grad.new_zeros(weight.shape).index_put(entries, found["W_values"], accumulate=True)
    return found


def of_transposed_layer(
    grad: Tensor, x: Tensor, W: Pattern, W_values: Tensor, precision: Any = None
) -> Gradients:
    return {
        "W_values": opsmith_ops.sddmm(*W, x.T, grad),
        "x": opsmith_ops.sparse_linear(grad, *W, W_values, precision=precision),
    }


def _layer_result(x: Tensor, W_indptr: Tensor, **_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], W_indptr.shape[0] - 1)


RULES = {
    "sparse_linear": Rules(of_layer, _layer_result, forward=forward_with_epilogue, vmap=batch_rows),
    "masked_linear": Rules(of_masked_layer, _layer_result, forward=forward_with_epilogue, vmap=batch_rows),
    "_sparse_linear_transposed": Rules(
        of_transposed_layer,
        lambda x, W_columns, **_: x.new_empty(x.shape[0], W_columns),
        shown_as="sparse_linear_transposed",
    ),
    "quantize_rows": Rules(meta=lambda x: (x, x.new_empty(x.shape[0]))),
}
