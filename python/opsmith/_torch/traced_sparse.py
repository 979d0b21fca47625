"""Dynamo can't pass a Matrix to a function that it doesn't look into, so it gets versions that unpack one."""

from typing import Any

import torch
from torch import Tensor

from opsmith._torch.sparse import slots_of
from opsmith.sparse import _attention, _products, _pruned
from opsmith.sparse._matrix import Matrix, Structure


def teach_dynamo() -> None:
    for method in ("transposed", "view", "make_torch_indices"):  # these call the engine
        setattr(Structure, method, torch.compiler.disable(getattr(Structure, method)))
    substitutes: dict[Any, Any] = {
        _products.spmm: spmm,
        _products.sddmm: sddmm,
        _attention.softmax: softmax,
        _attention.attention: attention,
        _pruned.linear: linear,
    }
    for original, traced in substitutes.items():
        torch.compiler.substitute_in_graph(original)(traced)


def _pattern(A: Matrix) -> tuple[Any, ...]:
    return tuple(slots_of("A", A).values())


def _written(name: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if result.requires_grad or (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError(f"{name}: out must have the result's shape and dtype, and can't take a gradient")
    return out.copy_(result)


def spmm(A: Matrix, x: Any, *, reduce: str = "sum", out: Any = None, kernel: str | None = None) -> Any:
    result = torch.ops.opsmith.spmm(*_pattern(A), torch.as_tensor(A.values), x, reduce, kernel)
    return _written("spmm", result, out)


def sddmm(A: Matrix, x: Any, y: Any, *, kernel: str | None = None) -> Matrix:
    return A.with_values(torch.ops.opsmith.sddmm(*_pattern(A), x, y, kernel))


def softmax(A: Matrix, *, kernel: str | None = None) -> Matrix:
    return A.with_values(torch.ops.opsmith.sparse_softmax(*_pattern(A), torch.as_tensor(A.values), kernel))


def attention(
    q: Any, k: Any, v: Any, mask: Matrix, *, scale: Any = None, out: Any = None, kernel: str | None = None
) -> Any:
    result = torch.ops.opsmith.sparse_attention(q, k, v, *_pattern(mask), scale, kernel)
    return _written("sparse_attention", result, out)


def linear(
    x: Any,
    W: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    residual: Any = None,
    precision: str | None = None,
    out: Any = None,
    kernel: str | None = None,
) -> Any:
    """A trace can't ask what a route costs, so it follows the weight's last choice."""
    ours, rest = torch.ops.opsmith, (bias, activation, residual)
    if isinstance(W, Matrix):
        result = ours.sparse_linear(x, *_pattern(W), torch.as_tensor(W.values), *rest, precision, kernel)
    elif W._router.went_dense and kernel is None:
        result = ours.linear(x, W.to_dense(), *rest, None, precision)
    else:
        kept = W._forms.kept
        values = kept.values_in(W._forms.weight)
        result = ours.sparse_linear(x, *_pattern(kept.template), values, *rest, precision, kernel)
    return _written("sparse_linear", result, out)
