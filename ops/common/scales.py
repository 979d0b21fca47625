"""The scales of 8-bit matrices, in PyTorch. `axis` is -2 for a left operand's, and -1 for a right one's."""

from torch import Tensor
from torch.nn import functional

BLOCK = 128


def _as_matrix(scale: Tensor, axis: int) -> Tensor:
    return scale if scale.dim() > 1 else scale.reshape((-1, 1) if axis == -2 else (1, -1))


def in_blocks(scale_a: Tensor, scale_b: Tensor, columns: int) -> bool:
    of_a, of_b = _as_matrix(scale_a, -2), _as_matrix(scale_b, -1)
    return of_a.shape[-1] != 1 or of_b.shape[-2] != 1 or of_b.shape[-1] not in (1, columns)


def scaled(operand: Tensor, scale: Tensor, axis: int) -> Tensor:
    """The values that the operand stands for, in the scale's dtype."""
    scale = _as_matrix(scale, axis)
    for dim in (-2, -1):
        if scale.shape[dim] not in (1, operand.shape[dim]):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, operand.shape[dim])
    return operand.to(scale.dtype) * scale


def scale_gradient(grad: Tensor, operand: Tensor, scale: Tensor, axis: int) -> Tensor:
    """Takes the gradient of `scaled(operand, scale, axis)`."""
    shape, terms = _as_matrix(scale, axis).shape, grad * operand.to(grad.dtype)
    for dim in (-2, -1):
        if shape[dim] not in (1, operand.shape[dim]):
            padding = (0, 0) * (dim == -2) + (0, -operand.shape[dim] % BLOCK)
            terms = functional.pad(terms, padding).unflatten(dim, (shape[dim], BLOCK)).sum(dim)
    return terms.sum_to_size(shape).reshape(scale.shape)
