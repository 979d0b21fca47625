"""The gradients of the grouped products. Each form's gradients are made of both forms."""

from collections.abc import Collection

from torch import Tensor

from opsmith._ops.common.autograd import Gradients
from opsmith._torch.operator import Rules

from . import reference
from .api import grouped_matmul


def of_rows(grad: Tensor, a: Tensor, b: Tensor, offsets: Tensor, needs: Collection[str]) -> Gradients:
    grad, found = grad.to(a.dtype), {}  # The result may be wider.
    if "a" in needs:
        found["a"] = grouped_matmul(grad, b.mT, offsets)
    if "b" in needs:  # It gets the layout of `b`, so that a weight's gradient needn't be copied into place.
        is_transposed = b.stride(1) == 1 and b.stride(2) != 1
        found["b"] = (
            grouped_matmul(grad.T, a, offsets).mT if is_transposed else grouped_matmul(a.T, grad, offsets)
        )
    return found


def of_terms(grad: Tensor, a: Tensor, b: Tensor, offsets: Tensor, needs: Collection[str]) -> Gradients:
    grad, found = grad.to(a.dtype), {}
    if "a" in needs:
        found["a"] = grouped_matmul(b, grad.mT, offsets).T
    if "b" in needs:
        found["b"] = grouped_matmul(a.T, grad, offsets)
    return found


RULES = {
    "grouped_matmul": Rules(of_rows, reference.empty_product),
    "_grouped_sums": Rules(of_terms, reference.empty_product, shown_as="grouped_matmul"),
}
