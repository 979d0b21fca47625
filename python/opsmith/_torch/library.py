"""Each operator as one of `torch.ops.opsmith`, made from its declaration alone."""

import os
import threading
from collections import Counter
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from opsmith._runtime.native import core
from opsmith._runtime.paths import spec_path
from opsmith._torch import inheritance, pytree, sparse, transposed
from opsmith._torch.mutation import OutOverload
from opsmith._torch.signature import Arguments, Signature

if TYPE_CHECKING:
    from opsmith.spec import Spec

#: The private operators that also give the sums which a backward pass needs, by the ones that they stand for.
VARIANTS = {"linear": "_linear_training", "gated_linear": "_gated_linear_training"}

_library = torch.library.Library("opsmith", "FRAGMENT")
transposed.define(_library)
pytree.register()
_by_operator: dict[core.Operator, "Registered"] = {}
_by_overload: dict[object, "Registered"] = {}
_versions: Counter[str] = Counter()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def registered(target: core.Operator | str) -> "Registered":
    operator = core.find_operator(target) if isinstance(target, str) else target
    if operator not in _by_operator:
        with _lock:
            if operator not in _by_operator:
                entry = Registered(operator)
                _by_operator[operator] = _by_overload[entry.overload] = entry
    return _by_operator[operator]


def registered_as(overload: object) -> "Registered | None":
    return _by_overload.get(overload)


def is_misaligned(tensor: torch.Tensor | None) -> bool:
    """Weights that are mapped from a file may start at any byte, which PyTorch takes on the host."""
    return tensor is not None and tensor.is_cpu and tensor.data_ptr() % tensor.element_size() > 0


@cache
def _only_a_device_follows(keys: int) -> bool:
    rest = torch._C.DispatchKeySet.from_raw_repr(keys) & torch._C._after_autograd_keyset
    return rest.highestPriorityTypeId() in (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def _edition(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_size


class Registered:
    def __init__(self, operator: core.Operator) -> None:
        self.operator, self.name, self.built_in = operator, operator.name, not operator.source
        self.signature = Signature(operator)
        self._spec: Spec | None = None
        self._spec_file = spec_path(operator.source) if operator.source else None
        self._spec_edition: tuple[int, ...] | None = None
        # A graph that holds an operator goes on meaning that version, so one loaded again gets a new name.
        _versions[self.name] += 1
        name = self.name if _versions[self.name] == 1 else f"{self.name}__{_versions[self.name]}"
        schema = self.signature.schema(name, self.signature.types, len(self.signature.outputs))
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.opsmith, name).default
        _library.impl(name, self._on_device, "CompositeExplicitAutograd")
        _library.impl(name, self._on_autograd, "Autograd", with_keyset=True)
        for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
            _library.impl(name, partial(self._on_autocast, device), key)
        torch.library.register_fake(self.overload, self._on_fake, lib=_library)
        # A built-in operator writes the whole of each output, so a graph can copy its result there.
        self.into = None if self.built_in else OutOverload(self, name, _library)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Through the dispatcher."""
        return self.signature.call(self.overload, self.signature.types, arguments)

    def below_autograd(self, arguments: Mapping[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self(arguments)

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Straight to the engine."""
        given = arguments
        if self.signature.prepared:
            given = self.signature.with_patterns(arguments, sparse.pattern_from)
        try:
            return inheritance.call(self.operator.call_directly, *map(given.get, self.signature.declared))
        except ValueError:
            misaligned = [name for name in self.signature.inputs if is_misaligned(arguments.get(name))]
            if not misaligned:
                raise
        return self.run({**arguments, **{name: arguments[name].clone() for name in misaligned}})

    def spec(self) -> "Spec | None":
        # A user's may be edited while the process lives.
        edition = _edition(self._spec_file) if self._spec_file else ()
        if edition != self._spec_edition:
            # A spec file may make tensors, and those must be real.
            with _disable_current_modes(), temporarily_clear_interpreter_stack():
                from opsmith._spec.discovery import spec_if_any

                self._spec, self._spec_edition = spec_if_any(self.operator), edition
        return self._spec

    def _on_device(self, *packed: Any) -> Any:
        return self.run(self.signature.unpack(packed))

    def _on_autograd(self, keys: torch.DispatchKeySet, *packed: Any) -> Any:
        if forward_ad._current_level >= 0:
            self._refuse_tangents(self.signature.unpack(packed))
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*packed):
            from opsmith._torch.training import record

            return record(self, self.signature.unpack(packed), Registered.below_autograd)
        if _only_a_device_follows(keys.raw_repr()):  # which saves converting the arguments once more
            return self.run(self.signature.unpack(packed))
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload.redispatch(keys & torch._C._after_autograd_keyset, *packed)

    def _on_autocast(self, device: str, *packed: Any) -> Any:
        from opsmith._torch.autocast import call_cast

        return call_cast(self, self.signature.unpack(packed), device)

    def _on_fake(self, *packed: Any) -> Any:
        from opsmith._torch.shapes import empty_outputs

        return empty_outputs(self, self.signature.unpack(packed))

    def _refuse_tangents(self, arguments: Arguments) -> None:
        for name, tensor in self.signature.tensors(arguments).items():
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(
                    f"{self.name}: {name} has a forward-mode tangent, but only reverse mode is supported"
                )
