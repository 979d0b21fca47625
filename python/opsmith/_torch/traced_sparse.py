"""Dynamo can't pass a Matrix to a function that it doesn't look into, so it gets versions that unpack one."""

from typing import Any

import torch
from torch import Tensor

from opsmith._pruning import traced
from opsmith._torch.sparse import slots_of
from opsmith.sparse import _attention, _matrix, _products, _pruned
from opsmith.sparse._matrix import Matrix
from opsmith.sparse._sources import SparseSource
from opsmith.sparse._structure import Structure


def teach_dynamo() -> None:
    # These call the engine.
    for owner, names in (
        (Structure, ("transposed", "to", "view", "copy", "make_torch_indices")),
        (SparseSource, ("_checked_values",)),
        (_matrix, ("csr_structure", "coo_structures", "_from_torch", "_from_scipy")),
    ):
        for name in names:
            setattr(owner, name, torch.compiler.disable(getattr(owner, name)))
    substitutes: dict[Any, Any] = {
        _products.spmm: spmm,
        _products.sddmm: sddmm,
        _attention.softmax: softmax,
        _attention.attention: attention,
        _pruned.linear: linear,
    }
    for original, substitute in substitutes.items():
        torch.compiler.substitute_in_graph(original)(substitute)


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
    scale = None if scale is None else float(scale)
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
    if isinstance(W, Matrix):
        rest = bias, activation, residual, precision, kernel
        result = torch.ops.opsmith.sparse_linear(x, *_pattern(W), torch.as_tensor(W.values), *rest)
    else:
        result = traced.linear(x, W, bias, activation, residual, precision, kernel)
    return _written("sparse_linear", result, out)
