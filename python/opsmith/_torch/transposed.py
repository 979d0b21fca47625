"""Products with a sparse matrix's transpose, for gradients.

The transposed pattern stays inside these operators, where a compiler can't reuse its memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opsmith._runtime.native import core
from opsmith._torch import inheritance
from opsmith._torch.levels import Function, apply, below
from opsmith._torch.sparse import pattern_from

_PARAMETERS = "Tensor indptr, Tensor indices, SymInt columns, Tensor values, Tensor x, str? precision=None"


def define(library: torch.library.Library) -> None:
    ours = torch.ops.opsmith
    spmm, linear = (core.find_operator(name).call_directly for name in ("spmm", "sparse_linear"))
    _define(  # A.T @ x
        library,
        "_spmm_transposed",
        run=lambda A, values, x, _: inheritance.call(spmm, A, x, None, values, None, None),
        shape=lambda columns, x: (columns, x.shape[1]),
        gradients=lambda A, values, x, grad, _: (ours.sddmm(*A, x, grad.T), ours.spmm(*A, values, grad)),
    )
    _define(  # x @ A
        library,
        "_sparse_linear_transposed",
        run=lambda A, values, x, precision: inheritance.call(
            linear, x, A, None, None, None, precision, values, None, None
        ),
        shape=lambda columns, x: (x.shape[0], columns),
        gradients=lambda A, values, x, grad, precision: (
            ours.sddmm(*A, x.T, grad),
            ours.sparse_linear(grad, *A, values, precision=precision),
        ),
    )


def _define(
    library: torch.library.Library,
    name: str,
    run: Callable[[core.Pattern, Tensor, Tensor, str | None], Any],
    shape: Callable[[int, Tensor], tuple[int, int]],
    gradients: Callable[..., tuple[Tensor, Tensor]],
) -> None:
    """`run` gets the transpose. `gradients` gets the matrix itself, and gives those of its values and x."""
    library.define(f"{name}({_PARAMETERS}) -> Tensor")

    def on_device(
        indptr: Tensor, indices: Tensor, columns: int, values: Tensor, x: Tensor, precision: str | None = None
    ) -> Any:
        transposed, order = pattern_from(indptr, indices, columns).transposed(values)
        return run(transposed, core.gather(values, order), x, precision)

    def fake(_indptr: Tensor, _indices: Tensor, columns: int, _values: Tensor, x: Tensor, *_: Any) -> Tensor:
        return x.new_empty(shape(columns, x))

    class Transposed(Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            indptr, indices, ctx.columns, values, x, ctx.precision = args
            ctx.save_for_backward(indptr, indices, values, x)
            return below(below_autograd, *args)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            indptr, indices, values, x = ctx.saved_tensors
            found = gradients((indptr, indices, ctx.columns), values, x, grads[0], ctx.precision)
            return None, None, None, *found, None

    def below_autograd(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*args)

    def on_autograd(
        indptr: Tensor, indices: Tensor, columns: int, values: Tensor, x: Tensor, precision: str | None = None
    ) -> Any:
        args = indptr, indices, columns, values, x, precision
        wanted = torch.is_grad_enabled() and (values.requires_grad or x.requires_grad)
        return apply(Transposed, *args) if wanted else below_autograd(*args)

    overload = getattr(torch.ops.opsmith, name).default
    library.impl(name, on_device, "CompositeExplicitAutograd")
    library.impl(name, on_autograd, "Autograd")
    torch.library.register_fake(overload, fake, lib=library)
