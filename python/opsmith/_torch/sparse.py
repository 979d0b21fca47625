"""A sparse matrix crosses the dispatcher as its index tensors, its width and its values.

So a graph takes any matrix of the same sizes. The engine knows a pattern's own index tensors by their
addresses, and finds its prepared formats again at no cost.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor

from opsmith._native import core
from opsmith._torch import inheritance
from opsmith.sparse._matrix import Matrix, Structure

#: What follows a prepared parameter's name in the schema, and its type.
PATTERN_SLOTS = {"_indptr": "Tensor", "_indices": "Tensor", "_columns": "SymInt"}
#: The built-in products' shapes, in terms that may be symbols.
SHAPES: dict[str, Callable[[Mapping[str, Any]], list[Any]]] = {
    "spmm": lambda given: [given["A_indptr"].shape[0] - 1, given["x"].shape[1]],
    "sddmm": lambda given: [given["A_indices"].shape[0]],
}


def slots_of(name: str, matrix: Matrix) -> dict[str, Any]:
    indptr, indices = matrix._structure.torch_indices or matrix._structure.make_torch_indices()
    return {f"{name}_indptr": indptr, f"{name}_indices": indices, f"{name}_columns": matrix.shape[1]}


def pattern_from(indptr: Tensor, indices: Tensor, columns: int) -> core.Pattern:
    return core.Pattern.from_csr(indptr, indices, max(indptr.numel() - 1, 0), columns)


@functools.lru_cache(maxsize=2)
def pattern_of_sizes(rows: int, columns: int, entries: int) -> core.Pattern:
    """Any one, on the host, for an operator to describe a call with."""
    indptr = numpy.linspace(0, entries, rows + 1).astype(numpy.int32)
    return core.Pattern.from_csr(indptr, numpy.zeros(entries, numpy.int32), rows, columns)


def teach_dynamo() -> None:
    """It can't pass a Matrix to a function that it doesn't look into, so it gets versions that unpack one."""
    from opsmith.sparse._products import sddmm, spmm

    for method in ("transposed", "view", "make_torch_indices"):  # these call the engine
        setattr(Structure, method, torch.compiler.disable(getattr(Structure, method)))

    @torch.compiler.substitute_in_graph(spmm)
    def traced_spmm(
        A: Matrix, x: Any, *, reduce: str = "sum", out: Any = None, kernel: str | None = None
    ) -> Any:
        result = torch.ops.opsmith.spmm(
            *slots_of("A", A).values(), torch.as_tensor(A.values), x, reduce, kernel
        )
        if out is None:
            return result
        if result.requires_grad or (out.shape, out.dtype) != (result.shape, result.dtype):
            raise ValueError("spmm: out must have the result's shape and dtype, and can't take a gradient")
        return out.copy_(result)

    @torch.compiler.substitute_in_graph(sddmm)
    def traced_sddmm(A: Matrix, x: Any, y: Any, *, kernel: str | None = None) -> Matrix:
        return A.with_values(torch.ops.opsmith.sddmm(*slots_of("A", A).values(), x, y, kernel))


def define_transposed_product(library: torch.library.Library) -> None:
    """`A.T @ x`, for gradients. Its pattern stays inside, where a compiler can't reuse the memory."""
    name = "_spmm_transposed"
    library.define(
        f"{name}(Tensor indptr, Tensor indices, SymInt columns, Tensor values, Tensor x) -> Tensor"
    )

    def run(indptr: Tensor, indices: Tensor, columns: int, values: Tensor, x: Tensor) -> Any:
        transposed, order = pattern_from(indptr, indices, columns).transposed(values)
        spmm = core.find_operator("spmm").call_directly
        return inheritance.call(spmm, transposed, x, None, core.gather(values, order), None, None)

    def fake(_indptr: Tensor, _indices: Tensor, columns: int, _values: Tensor, x: Tensor) -> Tensor:
        return x.new_empty(columns, x.shape[1])

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        indptr, indices, ctx.columns, values, x = inputs
        ctx.save_for_backward(indptr, indices, values, x)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indptr, indices, values, x = ctx.saved_tensors
        ours, pattern = torch.ops.opsmith, (indptr, indices, ctx.columns)
        return None, None, None, ours.sddmm(*pattern, x, grad.T), ours.spmm(*pattern, values, grad)

    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"opsmith::{name}", fake, lib=library)
    torch.library.register_autograd(f"opsmith::{name}", backward, setup_context=save, lib=library)
