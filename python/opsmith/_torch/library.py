"""Registering each operator in `torch.ops.opsmith`, from its declaration alone."""

import os
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

from opsmith._runtime.native import core
from opsmith._torch import autocast, autograd, compat, shapes, sparse, vmap
from opsmith._torch.mutation import OutOverload
from opsmith._torch.operator import TorchOperator

_library = torch.library.Library("opsmith", "FRAGMENT")
sparse.register_pytree()
_by_operator: dict[core.Operator, TorchOperator] = {}
_by_overload: dict[object, TorchOperator] = {}
#: A built-in operator writes the whole of each output, so it has none: a graph can copy its result there.
out_overloads: dict[core.Operator, OutOverload] = {}
_versions: Counter[str] = Counter()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def registered(target: core.Operator | str) -> TorchOperator:
    operator = core.find_operator(target) if isinstance(target, str) else target
    if operator not in _by_operator:
        with _lock:
            if operator not in _by_operator:
                _by_operator[operator] = _register(operator)
                count_flops()
    return _by_operator[operator]


def registered_as(overload: object) -> TorchOperator | None:
    return _by_overload.get(overload)


def count_flops() -> None:
    """Gives PyTorch's FLOP counter, if it has been imported, the operators that it doesn't know yet."""
    if not (counter := sys.modules.get("torch.utils.flop_counter")):
        return
    for entry in list(_by_operator.values()):
        if entry.overload.overloadpacket not in counter.flop_registry:
            counter.register_flop_formula(entry.overload.overloadpacket, get_raw=True)(partial(_flops, entry))


def _register(operator: core.Operator) -> TorchOperator:
    # A graph that holds an operator goes on meaning that version, so one loaded again gets a new name.
    _versions[operator.name] += 1
    version = _versions[operator.name]
    name = operator.name if version == 1 else f"{operator.name}__{version}"
    entry = _define(TorchOperator(operator), name)
    if entry.signature.saved:
        entry.saving = _define(TorchOperator(operator, saves=True), name, "saving")
    if not entry.built_in and entry.signature.outputs:
        out_overloads[operator] = OutOverload(entry, name, _library)
    return entry


def _define(entry: TorchOperator, packet: str, overload: str = "") -> TorchOperator:
    signature, name = entry.signature, f"{packet}.{overload}".rstrip(".")
    schema = signature.schema(name, signature.types, len(signature.outputs))
    _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    entry.overload = getattr(getattr(torch.ops.opsmith, packet), overload or "default")
    _by_overload[entry.overload] = entry
    _library.impl(name, lambda *packed: entry.run(signature.unpack(packed)), "CompositeExplicitAutograd")
    _library.impl(name, partial(_on_autograd, entry), "Autograd", with_keyset=True)
    for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
        _library.impl(name, partial(autocast.call, entry, device), key)
    torch.library.register_fake(
        entry.overload, lambda *packed: shapes.empty_outputs(entry, signature.unpack(packed)), lib=_library
    )
    torch.library.register_vmap(entry.overload, partial(vmap.call, entry), lib=_library)
    return entry


def _on_autograd(entry: TorchOperator, keys: Any, *packed: Any) -> Any:
    if compat.in_forward_ad():
        autograd.refuse_tangents(entry, entry.signature.unpack(packed))
    if torch.is_grad_enabled() and compat.any_requires_grad(*packed):
        return autograd.record(entry, entry.signature.unpack(packed), TorchOperator.below_autograd)
    if _only_a_device_follows(keys.raw_repr()):  # which saves converting the arguments once more
        return entry.run(entry.signature.unpack(packed))
    with compat.AutoDispatchBelowAutograd():
        return entry.overload.redispatch(keys & compat.KEYS_AFTER_AUTOGRAD, *packed)


@cache
def _only_a_device_follows(keys: int) -> bool:
    rest = compat.DispatchKeySet.from_raw_repr(keys) & compat.KEYS_AFTER_AUTOGRAD
    return rest.highestPriorityTypeId() in (compat.DispatchKey.CPU, compat.DispatchKey.CUDA)


def _flops(entry: TorchOperator, *packed: Any, out_val: Sequence[Any]) -> int:
    is_out = len(packed) > len(entry.signature.slots)
    arguments = out_overloads[entry.operator].unpack(packed)[0] if is_out else entry.signature.unpack(packed)
    return int(shapes.describe(entry, arguments)["flops"])
