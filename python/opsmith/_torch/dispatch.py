"""The calls that the engine sends here, since they may need a gradient, a subclass, autocast or a tracer."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opsmith._runtime.native import core
from opsmith._runtime.tracing import as_tensor, as_traced, holds_varying, is_plain, proxy_mode
from opsmith._torch import autograd, compat
from opsmith._torch.library import out_overloads, registered
from opsmith._torch.mutation import write_safely
from opsmith._torch.operator import TorchOperator, is_misaligned
from opsmith._torch.shapes import describe
from opsmith._torch.signature import Arguments, as_result
from opsmith._torch.sparse import slots_of
from opsmith.sparse._matrix import Matrix


def attach(mode_count: Callable[[], int] | None = None) -> None:
    """The engine sends every call here while `mode_count`, or else PyTorch's count of modes, isn't zero."""

    class Names:
        dispatch_mode_count = staticmethod(mode_count or compat.dispatch_mode_count)
        __getattr__ = staticmethod(partial(getattr, compat))

    core.attach_torch(dispatch, Names(), can_read_dispatch_keys())


def can_read_dispatch_keys() -> bool:
    """Whether the two words that the engine reads are zero for the default keys, and follow any change."""
    if len(now := core.dispatch_key_words()) != 2:
        return False
    included, excluded = compat.included_dispatch_keys(), compat.excluded_dispatch_keys()
    defaults = included.raw_repr() ^ now[0], excluded.raw_repr() ^ now[1]
    keys = compat.DispatchKey
    for changed in ((included.add(keys.Python), excluded), (included, excluded.remove(keys.AutocastCPU))):
        with compat.ForceDispatchKeys(*changed):
            words = core.dispatch_key_words()
        if words != tuple(each.raw_repr() ^ default for each, default in zip(changed, defaults, strict=True)):
            return False
    included, excluded = map(compat.DispatchKeySet.from_raw_repr, defaults)
    autocast_is_off = excluded.has(keys.AutocastCPU) and excluded.has(keys.AutocastCUDA)
    return autocast_is_off and not any(map(included.has, (keys.Python, keys.PreDispatch)))


def dispatch(operator: core.Operator, arguments: Arguments) -> Any:
    """The call's result, or NotImplemented for the engine to run it, or to say what is wrong with it."""
    entry = registered(operator)
    if not entry.saving:
        return _call(entry, arguments)
    saved = {name: arguments.pop(name, False) for name in entry.signature.saved}
    if all(given is False for given in saved.values()):
        return _call(entry, arguments)
    result = _call(
        entry.saving, arguments | {name: x for name, x in saved.items() if not isinstance(x, bool)}
    )
    if result is NotImplemented:
        return result
    return as_result(
        x for name, x in entry.saving.signature.results(result).items() if saved.get(name) is not False
    )


def _call(entry: TorchOperator, arguments: Arguments) -> Any:
    signature = entry.signature
    if not _unpack_matrices(entry, arguments):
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
            raise autograd.lost_gradient(
                entry, name, "its result is written to a given tensor" if outputs else why
            )
    if not signature.required <= arguments.keys() or not arrays:
        return NotImplemented
    if not all_torch and not _adopt_if_traced(entry, arguments, outputs):
        return NotImplemented
    inputs = signature.tensors(arguments)
    arrays = [*inputs.values(), *outputs.values()]
    if any(array.layout is not torch.strided for array in arrays):
        return NotImplemented

    autocast = not outputs and compat.is_any_autocast_enabled()  # as in PyTorch, never with `out`
    plain = not (autocast or core.is_traced()) and all(map(is_plain, arrays))
    if plain and with_gradient and not (compat.in_forward_ad() or compat.are_transforms_active()):
        return autograd.record(entry, signature.canonical(arguments), TorchOperator.run)  # with no dispatcher
    if plain and not with_gradient:
        return entry.run(arguments | outputs) if any(map(is_misaligned, inputs.values())) else NotImplemented
    try:
        if outputs and not entry.saves and (into := out_overloads.get(entry.operator)):
            return write_safely(into, arguments | outputs, [*outputs, *signature.mutated])
        call = partial(write_safely, entry, written=signature.mutated) if signature.mutated else entry
        with contextlib.nullcontext() if all_torch and not outputs else compat.DisableAutocast():
            return _copied(entry, call(arguments), outputs) if outputs else call(arguments)
    except RuntimeError as error:
        numbers = [name for name in signature.numbers if holds_varying(arguments.get(name))]
        if numbers and proxy_mode():  # Dynamo ends its graph at such an error.
            raise ValueError(
                f"{entry.name}: {numbers[0]} is a tensor whose value this trace would freeze: "
                "give it as a Python number"
            ) from error
        if "Expected a value of type" in str(error):  # the declaration says it better than the schema
            describe(entry, arguments)
        raise


def _unpack_matrices(entry: TorchOperator, arguments: Arguments) -> bool:
    """False if the call isn't PyTorch's, or if a prepared argument isn't a sparse matrix."""
    for name, parts in entry.signature.prepared.items():
        if name not in arguments:
            continue
        if not isinstance(matrix := arguments.pop(name), Matrix):
            return False
        if not any(isinstance(x, Tensor) for x in (matrix._values, *arguments.values())):
            return False
        arguments |= slots_of(name, matrix._structure.resolved())
        for part in parts:
            array = arguments[part] if part in arguments else getattr(matrix, part.removeprefix(f"{name}_"))
            arguments[part] = as_traced(as_tensor(array)) if core.is_traced() else as_tensor(array)
    return True


def _adopt_if_traced(entry: TorchOperator, arguments: Arguments, outputs: Arguments) -> bool:
    """Makes tensors of other frameworks' arrays, if a trace would else take the result for a constant."""
    if not (core.is_traced() or compat.are_transforms_active()):
        return False
    varying = next((name for name, x in (arguments | outputs).items() if holds_varying(x)), None)
    inputs = entry.signature.tensors(arguments)
    if varying is None or not all(hasattr(x, "__dlpack__") for x in inputs.values()):
        return False
    written = outputs | {name: inputs[name] for name in entry.signature.mutated if name in inputs}
    for name, array in written.items() or [next(iter(inputs.items()))]:  # These decide the result's kind.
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
    return compat.in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None


def _copied(entry: TorchOperator, made: Any, outputs: dict[str, Tensor]) -> Any:
    """The results, each in its given output if it has one."""
    results = entry.signature.results(made)
    for name, out in outputs.items():
        for fact, error in (("dtype", TypeError), ("shape", ValueError), ("device", ValueError)):
            if (has := getattr(out, fact)) != (wanted := getattr(results[name], fact)):
                raise error(f"{entry.name}: {name} has {fact} {has}, but the result has {fact} {wanted}")
    results |= {name: out.copy_(results[name]) for name, out in outputs.items()}
    return as_result(results.values())
