"""What an operator says of a call whose tensors have no memory, and whose sizes may be symbols."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.native import core
from opsmith._torch import sparse
from opsmith._torch.operator import TorchOperator
from opsmith._torch.signature import Arguments, as_result

_UNKNOWN_SIZE = 64  # stands for one that depends on data
_SYMBOLS = (SymInt, torch.SymFloat, torch.SymBool)


def hint_of(value: Any) -> Any:
    """Returns a symbol's value in the call that is being traced, without adding a guard."""
    if isinstance(value, list | tuple):
        return [hint_of(each) for each in value]
    if not isinstance(value, _SYMBOLS):
        return value
    node = value.node
    if node.hint is not None:
        return node.hint
    known = node.shape_env.size_hint(node.expr, allow_none=True)
    if known is None:
        known = node.expr.subs(dict.fromkeys(node.expr.free_symbols, _UNKNOWN_SIZE))
    return node.pytype(known)


def placeholders(entry: TorchOperator, arguments: Mapping[str, Any], *, on_host: bool = False) -> Arguments:
    """Arguments that the engine can describe or decide, though not run.

    A call with a sparse matrix is always moved to the host, where a stand-in for its pattern is.
    """

    def placeholder(x: Tensor) -> core.Tensor:
        device = "cpu" if on_host or entry.signature.prepared else str(x.device)
        layout = hint_of([x.shape, x.stride(), x.storage_offset()])
        return core.placeholder(layout[0], layout[1], layout[2], dtype_name(x.dtype), device)

    def pattern(indptr: Tensor, indices: Tensor, columns: int) -> core.Pattern:
        return sparse.pattern_of_sizes(*hint_of([indptr.numel() - 1, columns, indices.numel()]))

    arguments = entry.signature.with_patterns(arguments, pattern)
    described = {
        name: placeholder(x) if isinstance(x, Tensor) else hint_of(x) for name, x in arguments.items()
    }
    return entry.requests | described


def describe(entry: TorchOperator, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The call's outputs and FLOPs. Bad arguments raise what the call itself would."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and dtype_name(value.dtype) == "complex32":
            raise TypeError(f"{entry.name}: {name} has a dtype that Opsmith doesn't support: complex32")
    # On the host, since a trace may be for a GPU that this machine lacks.
    return entry.operator.describe(**placeholders(entry, arguments, on_host=True))


def empty_outputs(entry: TorchOperator, arguments: Arguments) -> Any:
    tensors = entry.signature.tensors(arguments)
    tensors = tensors or {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    first, *_ = tensors
    device = tensors[first].device
    for name, tensor in tensors.items():
        if tensor.device != device:
            raise ValueError(f"{entry.name}: {name} is on {tensor.device}, but {first} is on {device}")
    return as_result(
        torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for shape, strides, dtype in output_layouts(entry, arguments)
    )


def output_layouts(entry: TorchOperator, arguments: Arguments) -> list[tuple[Any, Any, torch.dtype]]:
    """Each output's shape, strides and dtype."""
    described = describe(entry, arguments)["outputs"]
    shapes = [shape for _, shape, _, _ in described]
    if shapes and (symbols := _symbols_in(list(arguments.values()))):
        symbolic = _symbolic_shapes(entry, arguments)
        if symbolic and hint_of(symbolic) == hint_of(shapes):
            shapes = symbolic
        else:
            from torch.fx.experimental.symbolic_shapes import guard_scalar  # its SymPy takes seconds

            for symbol in symbols:  # the shapes hold for these sizes alone
                guard_scalar(symbol)
    return [
        (shape, _dense(shape, strides), getattr(torch, dtype))
        for shape, (_, _, strides, dtype) in zip(shapes, described, strict=True)
    ]


def _symbols_in(value: Any) -> list[Any]:
    if isinstance(value, Tensor):
        return _symbols_in(value.shape)
    if isinstance(value, list | tuple):
        return [symbol for each in value for symbol in _symbols_in(each)]
    return [value] if isinstance(value, _SYMBOLS) else []


def _symbolic_shapes(entry: TorchOperator, arguments: Arguments) -> list[Any] | None:
    """The engine computes with numbers alone, but an operator's reference is PyTorch, which knows symbols."""
    if (meta := entry.rules.meta) is None:
        return None
    given = {name: x for name, x in arguments.items() if name not in ("kernel", "precision")}
    given |= {name: given[name].clone() for name in entry.signature.mutated if name in given}
    try:
        results = meta(**given, **entry.requests)
    except Exception:  # it may read values, or not be PyTorch at all
        return None
    return [result.shape for result in (results if isinstance(results, tuple | list) else [results])]


def _dense(shape: Sequence[Any], model: Sequence[int]) -> Sequence[Any]:
    """Returns dense strides whose dimensions are in the same order as in `model`."""
    if not _symbols_in(shape):
        return model
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (model[axis], hint_of(shape[axis]) != 1)):
        strides[axis] = step
        step = step * torch.sym_max(shape[axis], 1)
    return strides
