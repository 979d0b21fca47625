"""An operator as PyTorch sees it: its overload, and the rules by which it is differentiated and traced."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opsmith._runtime.native import core
from opsmith._runtime.operators import family_module
from opsmith._runtime.paths import spec_path
from opsmith._torch import compat, modes, sparse
from opsmith._torch.signature import Arguments, Signature


@dataclass(frozen=True)
class Rules:
    """What a declaration can't say. They come from a family's `autograd.py`, or from a user's spec."""

    #: As `Spec.backward`.
    backward: Callable[..., Mapping[str, torch.Tensor | None]] | None = None
    #: Takes a call's fake tensors, and gives tensors of the results' shapes, whose sizes may be symbols.
    meta: Callable[..., Any] | None = None
    #: In place of `backward`, for a call that saves outputs.
    saving_backward: Callable[..., Mapping[str, torch.Tensor | None]] | None = None
    #: Takes a `Recorder` and the arguments, and makes a call that needs a gradient, in steps if need be.
    forward: Callable[[Any, Arguments], Any] | None = None
    #: Takes the arguments and the names of those that `vmap` has given a first dimension. It gives the
    #: arguments of one call whose results are the members' in order, or None if there is no such call.
    vmap: Callable[[Arguments, Collection[str]], Arguments | None] | None = None
    #: For a private operator, the public one that reports show in its place.
    shown_as: str = ""


class TorchOperator:
    """`torch.ops.opsmith.NAME.default`, or `NAME.saving`, which also returns the saved outputs."""

    overload: Any
    saving: "TorchOperator | None" = None

    def __init__(self, operator: core.Operator, *, saves: bool = False) -> None:
        self.operator, self.name, self.saves = operator, operator.name, saves
        self.built_in = not operator.source
        self.signature = Signature(operator, saving=saves)
        self.function = core.Function(operator, direct=True)
        self.requests = dict.fromkeys(self.signature.saved if saves else (), True)
        self._spec_file = spec_path(operator.source) if operator.source else None
        self._rules: tuple[object, Rules] = None, Rules()

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Calls the operator through PyTorch's dispatcher."""
        return self.signature.call(self.overload, self.signature.types, arguments)

    def below_autograd(self, arguments: Mapping[str, Any]) -> Any:
        with compat.AutoDispatchBelowAutograd():
            return self(arguments)

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Calls the engine directly. A misaligned input is copied first."""
        given = arguments
        if self.signature.prepared:
            given = self.signature.with_patterns(arguments, sparse.pattern_from)
        try:
            return modes.call_in_inherited(self.function, **{**self.requests, **given})
        except ValueError:
            copied = [name for name in self.signature.inputs if is_misaligned(arguments.get(name))]
            if not copied or set(copied) & set(self.signature.mutated):
                raise
        return self.run({**arguments, **{name: arguments[name].clone() for name in copied}})

    @property
    def public_name(self) -> str:
        return self.rules.shown_as or self.name if self.name.startswith("_") else self.name

    @property
    def rules(self) -> Rules:
        # A user's spec may be edited while the process lives.
        version = _file_version(self._spec_file) if self._spec_file else ()
        if version != self._rules[0]:
            # Importing them may make tensors, and those must be real.
            with compat.outside_dispatch_modes(), compat.outside_transforms():
                self._rules = version, self._find_rules()
        return self._rules[1]

    def _find_rules(self) -> Rules:
        if self.built_in:
            rules: Rules = family_module(self.operator, "autograd").RULES[self.name]
            return rules
        from opsmith._spec.discovery import call_with, spec_if_any  # late, since it may be importing PyTorch

        if (spec := spec_if_any(self.operator)) is None:
            return Rules()
        reference = functools.partial(call_with, spec.reference)
        return Rules(spec.backward, lambda **arguments: reference(arguments))


def is_misaligned(tensor: torch.Tensor | None) -> bool:
    """Weights that are mapped from a file may start at any byte, which PyTorch takes on the host."""
    return tensor is not None and tensor.is_cpu and tensor.data_ptr() % tensor.element_size() > 0


def _file_version(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_mtime_ns, status.st_size
