"""The calls that the engine hands over, since they may need a gradient, a subclass, autocast or a mode."""

from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from opsmith._native import core
from opsmith._torch.library import Registered, is_misaligned, registered
from opsmith._torch.signature import Arguments
from opsmith._torch.sparse import slots_of
from opsmith.sparse._arrays import adopt
from opsmith.sparse._matrix import Matrix


def take(operator: core.Operator, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """The call's result, or NotImplemented for the engine to run it, or to say what is wrong with it."""
    entry = registered(operator)
    signature = entry.signature
    names = signature.declared if kwargs is None else signature.positional
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or any(
        name in given or name not in signature.declared for name in kwargs or ()
    ):
        return NotImplemented
    arguments = {name: value for name, value in (given | (kwargs or {})).items() if value is not None}
    outputs = {name: arguments.pop(name) for name in signature.outputs if name in arguments}
    if not _unpack_matrices(entry, arguments):
        return NotImplemented
    inputs = signature.tensors(arguments)
    arrays = [*inputs.values(), *outputs.values()]
    all_torch = all(isinstance(array, Tensor) for array in arrays)

    for name, value in (arguments | outputs).items():
        if _has_gradient(value) and (outputs or not all_torch or name not in inputs):
            why = (
                "its result is written to a given tensor"
                if outputs
                else "some of its arrays aren't PyTorch's"
                if name in inputs
                else "it is read as a plain number"
            )
            raise ValueError(
                f"{entry.name}: {name} requires a gradient, which would be lost because {why}: "
                "detach it, or use torch.no_grad()"
            )
    if not all_torch or not _concerns_dispatcher(arrays, bool(outputs)):
        return NotImplemented
    try:
        return _write(entry, arguments, outputs) if outputs else entry(arguments)
    except RuntimeError as error:
        if "Expected a value of type" in str(error):  # the declaration says it better than the schema
            from opsmith._torch.shapes import describe

            describe(entry, arguments)
        raise


def _unpack_matrices(entry: Registered, arguments: Arguments) -> bool:
    """False if the call isn't PyTorch's, or if a prepared argument isn't a sparse matrix."""
    for name, parts in entry.signature.prepared.items():
        if name not in arguments:
            continue
        matrix, dense = arguments.pop(name), entry.signature.tensors(arguments).values()
        if not isinstance(matrix, Matrix) or not any(isinstance(x, Tensor) for x in (*dense, matrix.values)):
            return False
        arguments |= slots_of(name, matrix)
        for part in parts:
            array = arguments.get(part, getattr(matrix, part.removeprefix(f"{name}_")))
            arguments[part] = array if isinstance(array, Tensor) else adopt(array, "torch")
    return True


def _has_gradient(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None


def _concerns_dispatcher(tensors: list[Tensor], has_outputs: bool) -> bool:
    if not tensors or any(tensor.layout != torch.strided for tensor in tensors):
        return False
    # As in PyTorch, a call with `out` is never autocast.
    if torch._C._len_torch_dispatch_stack() or (torch._C._is_any_autocast_enabled() and not has_outputs):
        return True
    return any(
        type(tensor) not in (Tensor, torch.nn.Parameter)
        or _has_gradient(tensor)
        or tensor.is_meta
        or is_functorch_wrapped_tensor(tensor)
        or torch._is_functional_tensor(tensor)
        or (not has_outputs and torch._C._has_storage(tensor) and is_misaligned(tensor))
        for tensor in tensors
    )


def _write(entry: Registered, arguments: Arguments, outputs: dict[str, Tensor]) -> Any:
    """A registered operator changes no argument, so its results are copied."""
    with torch._C._DisableAutocast():
        made = entry(arguments)
    results = dict(zip(entry.signature.outputs, made if isinstance(made, tuple) else [made], strict=True))
    for name, out in outputs.items():
        for fact, error in (("dtype", TypeError), ("shape", ValueError), ("device", ValueError)):
            if (has := getattr(out, fact)) != (wanted := getattr(results[name], fact)):
                raise error(f"{entry.name}: {name} has {fact} {has}, but the result has {fact} {wanted}")
    results |= {name: out.copy_(results[name]) for name, out in outputs.items()}
    return tuple(results.values()) if isinstance(made, tuple) else results[entry.signature.outputs[0]]
