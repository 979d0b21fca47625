"""The gradient of an aggregation is one over the reversed edges."""

from torch import Tensor

from opsmith._ops.common.autograd import Gradients, opsmith_ops
from opsmith._torch.operator import Rules

_REVERSED = {"none": "none", "source": "target", "target": "source"}


def of_aggregate(
    grad: Tensor, x: Tensor, sources: Tensor, targets: Tensor, mean_by: str = "none"
) -> Gradients:
    return {"x": opsmith_ops._aggregate(grad, targets, sources, x.shape[0], _REVERSED[mean_by])}


RULES = {
    "_aggregate": Rules(of_aggregate, lambda x, rows, **_: x.new_empty(rows, x.shape[1]), shown_as="spmm")
}
