"""The gradients of a pruned layer. Autograd sums each over the dimensions that were broadcast."""

import math
from collections.abc import Collection

import torch
from torch import Tensor


def of_layer(
    grad: Tensor,
    x: Tensor,
    W_indptr: Tensor,
    W_indices: Tensor,
    W_columns: int,
    W_values: Tensor,
    needs: Collection[str],
    precision: str | None = None,
) -> dict[str, Tensor]:
    """`grad` is from before the activation."""
    ours, pattern, rows = torch.ops.opsmith, (W_indptr, W_indices, W_columns), math.prod(x.shape[:-1])
    flat = grad.reshape(rows, grad.shape[-1])
    found = {"bias": grad, "residual": grad}
    if "x" in needs:
        found["x"] = ours._sparse_linear_transposed(*pattern, W_values, flat, precision).view(x.shape)
    if "W_values" in needs:
        found["W_values"] = ours.sddmm(*pattern, flat.T, x.reshape(rows, x.shape[-1]))
    return found
