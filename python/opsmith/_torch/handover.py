"""The calls that the engine hands over, since they may need a gradient, a subclass, autocast or a tracer."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from opsmith._native import core
from opsmith._torch.autograd import backward_of
from opsmith._torch.library import Registered, is_misaligned, registered
from opsmith._torch.signature import Arguments, Signature
from opsmith._torch.sparse import slots_of
from opsmith.sparse._arrays import adopt
from opsmith.sparse._matrix import Matrix

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def take(operator: core.Operator, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """The call's result, or NotImplemented for the engine to run it, or to say what is wrong with it."""
    entry = registered(operator)
    signature = entry.signature
    if (arguments := _by_name(signature, args, kwargs)) is None or not _unpack_matrices(entry, arguments):
        return NotImplemented
    outputs = {name: arguments.pop(name) for name in signature.outputs if name in arguments}
    inputs = signature.tensors(arguments)
    arrays = [*inputs.values(), *outputs.values()]
    all_torch = all(isinstance(array, Tensor) for array in arrays)
    with_gradient = [
        name for name, x in (arguments | outputs).items() if isinstance(x, Tensor) and _has_gradient(x)
    ]
    for name in with_gradient:
        if outputs or not all_torch or name not in inputs:
            why = "some of its arrays aren't PyTorch's" if name in inputs else "it is read as a plain number"
            why = "its result is written to a given tensor" if outputs else why
            raise ValueError(
                f"{entry.name}: {name} requires a gradient, which would be lost because {why}: "
                "detach it, or use torch.no_grad()"
            )
    if not all_torch or not signature.required <= arguments.keys():
        return NotImplemented
    if not arrays or any(array.layout is not torch.strided for array in arrays):
        return NotImplemented

    autocast = not outputs and torch._C._is_any_autocast_enabled()  # as in PyTorch, never with `out`
    plain = not (autocast or core.is_traced()) and all(map(is_plain, arrays))
    if not (autocast or outputs) and forward_ad._current_level < 0:
        # Autograd alone needs no dispatcher, and torch.func needs it to come first.
        if plain and with_gradient:
            return _training().record(entry, signature.canonical(arguments), Registered.run)
        if _in_functional_gradient() and (with_gradient or backward_of(entry)):
            return _training().record(entry, signature.canonical(arguments), Registered.__call__)
    if plain and not with_gradient:
        return entry.run(arguments | outputs) if any(map(is_misaligned, inputs.values())) else NotImplemented
    try:
        return _write(entry, arguments, outputs) if outputs else entry(arguments)
    except RuntimeError as error:
        if "Expected a value of type" in str(error):  # the declaration says it better than the schema
            from opsmith._torch.shapes import describe

            describe(entry, arguments)
        raise


def _by_name(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Arguments | None:
    """None if they don't fit. Without `kwargs`, every parameter comes in order."""
    names = signature.declared if kwargs is None else signature.positional
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or (
        kwargs and any(key in given or key not in signature.declared for key in kwargs)
    ):
        return None
    return {name: value for name, value in (given | (kwargs or {})).items() if value is not None}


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


def _has_gradient(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _in_functional_gradient() -> bool:
    return any(transform.key() == TransformType.Grad for transform in get_interpreter_stack() or ())


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and not (
        tensor.is_meta or is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    )


@functools.cache
def _training() -> ModuleType:
    return importlib.import_module("opsmith._torch.training")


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
