"""A pruned layer in PyTorch: its meaning, the scale of its rounding errors, and the quickest ways to it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith._ops.common.epilogue import ACTIVATIONS, epilogue_scale
from opsmith._ops.common.patterns import longest_row, once_for_each_matrix, rows_of, widened
from opsmith.sparse._matrix import Matrix
from opsmith.spec import ErrorScale


def _through(convert: Callable[[Matrix], Tensor]) -> Callable[..., Tensor]:
    def layer(
        x: Tensor,
        W: Matrix,
        bias: Tensor | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        weight = convert(W)
        if bias is None or bias.shape == W.shape[:1]:
            result = functional.linear(
                x.to(weight.dtype), weight, bias if bias is None else bias.to(weight.dtype)
            )
        else:
            result = functional.linear(x.to(weight.dtype), weight) + bias
        result = ACTIVATIONS[activation](result)
        return (result if residual is None else result + residual).to(x.dtype)

    return layer


def _dense(W: Matrix) -> Tensor:
    weight: Tensor = W.to_dense()
    return weight


#: Wide, so that duplicates add up without rounding.
layer = _through(lambda W: _dense(W.with_values(widened(W.values))))


def layer_scale(
    x: Tensor,
    W: Matrix,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> ErrorScale:
    summed = layer(x.abs(), W.with_values(W.values.abs()))
    return epilogue_scale(layer(x, W), summed, max(W.shape[1], longest_row(W)), bias, activation, residual)


def transposed_layer(x: Tensor, W: Matrix) -> Tensor:
    return (widened(x) @ _dense(W.with_values(widened(W.values)))).to(x.dtype)


def transposed_scale(x: Tensor, W: Matrix) -> ErrorScale:
    return layer_scale(x, W.T)


def _kept(weight: Tensor, W: Matrix) -> Matrix:
    return W.with_values(weight[rows_of(W), W.indices])


def _for_dense_weight(function: Callable[..., Any]) -> Callable[..., Any]:
    def masked(
        x: Tensor,
        weight: Tensor,
        W: Matrix,
        bias: Tensor | None = None,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Any:
        return function(x, _kept(weight, W), bias, activation, residual)

    return masked


masked_layer, masked_layer_scale = _for_dense_weight(layer), _for_dense_weight(layer_scale)
_mask_of = once_for_each_matrix(lambda W: _dense(W.with_values(torch.ones_like(W.values))))


def dense_layer(x: Tensor, weight: Tensor, W: Matrix, precision: object = None, **epilogue: Any) -> Tensor:
    """As `torch.nn.utils.prune` computes it."""
    return _through(lambda W: weight * _mask_of(W))(x, W, **epilogue)


def _in_blocks(side: int, W: Matrix) -> Tensor:
    if W.device == "cpu" or any(size % side for size in W.shape):
        raise NotImplementedError(f"it needs a GPU, and sizes that are multiples of {side}")
    return _dense(W).to_sparse_bsr((side, side))


def _two_four(W: Matrix) -> Tensor:
    weight = _dense(W)
    if not weight.is_cuda or weight.shape[1] % 4 or (weight.view(-1, 4).count_nonzero(1) > 2).any():
        raise NotImplementedError("it needs a GPU, and a weight that is 2:4")
    return torch.sparse.to_sparse_semi_structured(weight)


_LAYOUTS: dict[str, Callable[[Matrix], Tensor]] = {
    "torch": _dense,
    "torch.csr": lambda W: _dense(W).to_sparse_csr(),
    **{f"torch.bsr{side}": functools.partial(_in_blocks, side) for side in (32, 64, 128)},
    "torch.two_four": _two_four,
}
PEERS = {name: _through(once_for_each_matrix(convert)) for name, convert in _LAYOUTS.items()}


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """It is defined in float32, which decides its ties, whatever it is given."""
    values = x.float()
    peaks = functional.pad(values.abs(), (0, 1)).amax(1)
    scales = torch.where(peaks.isfinite(), peaks * (1 / 127), torch.nan)
    steps = torch.where(scales[:, None] > 0, values / scales[:, None], 0)
    return steps.round().clamp(-127, 127).to(torch.int8), scales
