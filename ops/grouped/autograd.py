"""The gradients of the grouped products. Each form's gradients are made of both forms."""

from collections.abc import Collection

from torch import Tensor

from opsmith._ops.common.autograd import Gradients
from opsmith._ops.common.scales import scale_gradient, scaled
from opsmith._torch.operator import Rules

from . import reference
from .api import grouped_matmul


def of_rows(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    needs: Collection[str],
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
) -> Gradients:
    """8-bit operands get no gradient, as in `scaled_matmul`, but their scales do."""
    if scale_a is not None and scale_b is not None:
        of_b = reference.by_group(scale_b)
        operands = of_rows(grad, scaled(a, scale_a, -2), scaled(b, of_b, -1), offsets, ("a", "b"))
        return {
            "scale_a": scale_gradient(operands["a"], a, scale_a, -2),
            "scale_b": scale_gradient(operands["b"], b, of_b, -1).reshape(scale_b.shape),
        }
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
    "_gated_grouped_matmul": Rules(
        meta=lambda a, rows, b, **_: a.new_empty(len(rows), b.shape[2]), shown_as="moe"
    ),
}
