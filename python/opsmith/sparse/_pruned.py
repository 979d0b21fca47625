"""A pruned weight, and the linear layer on it. PyTorch is needed only to make one."""

from typing import TYPE_CHECKING, Any, TypeVar

from opsmith._frameworks import dtype_name
from opsmith._matmul import Activation, Precision
from opsmith._native import core
from opsmith._operators import stands_for
from opsmith.sparse._attribute import as_attribute, as_tensor
from opsmith.sparse._matrix import DTYPES, Matrix

if TYPE_CHECKING:
    import torch

    from opsmith._pruning.forms import Forms

Array = TypeVar("Array")

_linear = core.find_operator("sparse_linear").call_in_order
_TYPICAL_ROWS = 1024


class Pruned:
    """A weight of which only some elements count. `pruned` makes one, and `linear` multiplies by it."""

    __slots__ = ("_forms", "_router")

    def __init__(self, forms: "Forms") -> None:
        from opsmith._pruning.routes import Router

        self._forms, self._router = forms, Router(forms)

    @property
    def shape(self) -> tuple[int, int]:
        return self._forms.kept.template.shape

    @property
    def nnz(self) -> int:
        """How many elements are kept."""
        return self._forms.kept.template.nnz

    def to_dense(self) -> "torch.Tensor":
        """A copy of the weight, with zeros where it is pruned."""
        return self._forms.masked()

    def plan(self, x: Any = None, bias: Any = None, **options: Any) -> str:
        """How `linear` decomposes the weight for these arguments, and what the other ways would cost.

        Without `x`, it is for an input of 1,024 rows.
        """
        if x is None:
            x = self._forms.weight.detach().new_zeros(_TYPICAL_ROWS, self.shape[1])
        return "\n".join([repr(self), *self._router.describe({"x": x, "bias": bias, **options})])

    def specialize(self, x: Any, bias: Any = None, **options: Any) -> bool:
        """Compiles a kernel for just this pattern, and races it on these arguments of `linear`.

        It says whether that kernel won. If so it is kept, for later processes too.
        """
        return self._router.specialize({"x": x, "bias": bias, **options})

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._forms.weight, self._forms.bits)

    def __str__(self) -> str:
        return self.plan()

    def __repr__(self) -> str:
        weight = self._forms.weight
        size = f"{self.shape[0]}x{self.shape[1]}, {self.nnz} kept"
        return f"opsmith.sparse.Pruned({size}, {dtype_name(weight.dtype)} on {weight.device})"


def _restored(weight: "torch.Tensor", bits: "torch.Tensor") -> Pruned:
    from opsmith._pruning.forms import Forms

    return Pruned(Forms(weight, bits))


def pruned(weight: Any, mask: Any) -> Pruned:
    """A layer's [outputs, inputs] weight without the elements that `mask`, or an Attribute, prunes.

    A PyTorch weight stays the caller's: it gets the gradients, and is read again after it changes in place.
    """
    import torch

    from opsmith._pruning.forms import Forms

    if not isinstance(weight, torch.Tensor) or weight.layout != torch.strided:
        weight = as_tensor(weight, "pruned: weight")
    if weight.dim() != 2:
        raise ValueError(f"pruned: weight has shape {list(weight.shape)}, but must have two dimensions")
    if (dtype := dtype_name(weight.dtype)) not in DTYPES:
        raise TypeError(f"pruned: weight has dtype {dtype}, but must be one of {', '.join(DTYPES)}")
    mask = as_attribute(mask, "pruned: mask")
    if mask.shape != weight.shape:
        raise ValueError(
            f"pruned: mask has shape {list(mask.shape)}, but weight has shape {list(weight.shape)}"
        )
    return Pruned(Forms(weight, mask.bits))


def _main_call(x: Any, W: Any, bias: Any = None, **options: Any) -> tuple[str, dict[str, Any]]:
    given = {"x": x, "bias": bias, **options}
    return W._router.main_call(given) if isinstance(W, Pruned) else ("sparse_linear", given | {"W": W})


@stands_for("sparse_linear", _main_call)
def linear(
    x: Array,
    W: Pruned | Matrix,
    bias: Any = None,
    *,
    activation: Activation | None = None,
    residual: Any = None,
    precision: Precision | None = None,
    out: Array | None = None,
    kernel: str | None = None,
) -> Array:
    """`activation(x @ W.T + bias) + residual`, for a finite `x` and a pruned weight or a sparse matrix."""
    result: Array
    if not isinstance(W, Pruned):
        result = _linear(x, W, bias, activation, residual, precision, None, out, kernel)
        return result
    plain = precision is None and out is None and kernel is None
    if not plain or (result := W._router.repeat(x, bias, activation, residual)) is None:
        given = {"x": x, "bias": bias, "activation": activation, "residual": residual}
        result = W._router.run(given | {"precision": precision, "out": out, "kernel": kernel})
    return result
