"""The calls that the engine hands over, since they may need a gradient, a subclass, autocast or a tracer."""

import contextlib
import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad

from opsmith._runtime.native import core
from opsmith._runtime.tracing import as_tensor, as_traced, holds_varying, proxy_mode
from opsmith._torch.library import Registered, is_misaligned, registered
from opsmith._torch.signature import Arguments, Signature
from opsmith._torch.sparse import slots_of_structure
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
    if not signature.required <= arguments.keys() or not arrays:
        return NotImplemented
    if not all_torch and not _adopt_if_traced(entry, arguments, outputs):
        return NotImplemented
    inputs = signature.tensors(arguments)
    arrays = [*inputs.values(), *outputs.values()]
    if any(array.layout is not torch.strided for array in arrays):
        return NotImplemented

    autocast = not outputs and torch._C._is_any_autocast_enabled()  # as in PyTorch, never with `out`
    plain = not (autocast or core.is_traced()) and all(map(is_plain, arrays))
    autograd_alone = forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active()
    if plain and with_gradient and autograd_alone:  # That needs no dispatcher.
        return _training().record(entry, signature.canonical(arguments), Registered.run)
    if plain and not with_gradient:
        return entry.run(arguments | outputs) if any(map(is_misaligned, inputs.values())) else NotImplemented
    try:
        if outputs and entry.into:
            return entry.into(arguments, outputs)
        with contextlib.nullcontext() if all_torch and not outputs else torch._C._DisableAutocast():
            return _copied(entry, entry(arguments), outputs) if outputs else entry(arguments)
    except RuntimeError as error:
        numbers = [name for name in signature.numbers if holds_varying(arguments.get(name))]
        if numbers and proxy_mode():  # Dynamo ends its graph at such an error.
            raise ValueError(
                f"{entry.name}: {numbers[0]} is a tensor whose value this trace would freeze: "
                "give it as a Python number"
            ) from error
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
        if not isinstance(matrix := arguments.pop(name), Matrix):
            return False
        if not any(isinstance(x, Tensor) for x in (matrix._values, *arguments.values())):
            return False
        arguments |= slots_of_structure(name, matrix._structure.settled())
        for part in parts:
            array = arguments[part] if part in arguments else getattr(matrix, part.removeprefix(f"{name}_"))
            arguments[part] = as_traced(as_tensor(array)) if core.is_traced() else as_tensor(array)
    return True


def _adopt_if_traced(entry: Registered, arguments: Arguments, outputs: Arguments) -> bool:
    """Makes tensors of other frameworks' arrays, if a trace would else take the result for a constant."""
    if not (core.is_traced() or torch._C._are_functorch_transforms_active()):
        return False
    varying = next((name for name, x in (arguments | outputs).items() if holds_varying(x)), None)
    inputs = entry.signature.tensors(arguments)
    if varying is None or not all(hasattr(x, "__dlpack__") for x in inputs.values()):
        return False
    for name, array in outputs.items() or [next(iter(inputs.items()))]:  # These decide the result's kind.
        if not isinstance(array, Tensor):
            raise ValueError(
                f"{entry.name}: the result would have the type of {name}, {type(array).__name__}, and so a "
                f"trace would freeze {varying}: make {name} a PyTorch tensor"
            )
    arguments |= {name: as_tensor(array) for name, array in inputs.items()}
    return True


def _has_gradient(tensor: Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TYPES and not (
        tensor.is_meta or is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor)
    )


@functools.cache
def _training() -> ModuleType:
    return importlib.import_module("opsmith._torch.training")


def _copied(entry: Registered, made: Any, outputs: dict[str, Tensor]) -> Any:
    """The results, each in its given output if it has one."""
    results = dict(zip(entry.signature.outputs, made if isinstance(made, tuple) else [made], strict=True))
    for name, out in outputs.items():
        for fact, error in (("dtype", TypeError), ("shape", ValueError), ("device", ValueError)):
            if (has := getattr(out, fact)) != (wanted := getattr(results[name], fact)):
                raise error(f"{entry.name}: {name} has {fact} {has}, but the result has {fact} {wanted}")
    results |= {name: out.copy_(results[name]) for name, out in outputs.items()}
    return tuple(results.values()) if isinstance(made, tuple) else results[entry.signature.outputs[0]]
