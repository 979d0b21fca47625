"""An operator's declaration as a schema, and its arguments on either side of PyTorch's dispatcher."""

import keyword
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from opsmith._runtime import tracing
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.native import core
from opsmith._torch import compat
from opsmith._torch.sparse import PATTERN_SLOTS

#: A call's arguments by name, `kernel` among them. One that is left out is absent, and never None.
Arguments = dict[str, Any]

_TYPES = {
    "input": "Tensor",
    "integer": "SymInt",
    "integers": "SymInt[]",
    "flag": "bool",
    "real": "float",
    "scalar": "Scalar",
    "choice": "str",
    "dtype": "ScalarType",
    "precision": "str",
}
_WORD = "_word"
#: Inductor passes arguments by name, through functions that have a `kernel` and a `cls` of their own.
_RESERVED = {*keyword.kwlist, "kernel", "cls"}


def _plain(value: Any) -> Any:
    """A number, or a list of them, in place of tensors or NumPy's scalars."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, torch.Tensor):
        return tracing.number_in(value)
    return value.item() if getattr(value, "shape", None) == () else value


class Signature:
    """The schema has the parameters but the outputs, then `kernel`, then a string for each that takes words
    besides numbers, as `padding` does. With `saving`, the results include those saved for backward."""

    def __init__(self, operator: core.Operator, *, saving: bool) -> None:
        # The engine finds an interned name by its address.
        parameters = [p | {"name": sys.intern(p["name"])} for p in operator.parameters]

        def named(*kinds: str) -> list[str]:
            return [p["name"] for p in parameters if p["kind"] in kinds]

        def flagged(field: str) -> list[str]:
            return [p["name"] for p in parameters if p[field]]

        self.inputs, self.saved = named("input", "part"), flagged("saved")
        self.outputs = [name for name in named("output") if saving or name not in self.saved]
        self.in_place, self.mutated, self.batched = map(flagged, ("in_place", "mutated", "batched"))
        self.differentiable = [name for name in self.outputs if name in flagged("has_gradient")]
        self.autocast = [name for name in self.inputs if name in flagged("follows_autocast")]
        self.roles: dict[str, str] = {p["role"]: p["name"] for p in parameters if p["role"]}
        #: Which of PyTorch's `fp32_precision` settings it follows, if it has a `precision`.
        self.precision_setting = next((p["torch_setting"] for p in parameters if p["torch_setting"]), None)
        #: Each prepared parameter, with the inputs that are its attributes, such as a matrix's values.
        self.prepared = {
            owner: [part for part in named("part") if part.startswith(f"{owner}_")]
            for owner in named("prepared")
        }
        self.required = {p["name"] for p in parameters if p["required"] and p["kind"] != "prepared"}
        self.positional = named(*_TYPES, "prepared")
        self._dtypes, self._lists = named("dtype"), named("integers")
        self.numbers = named("real", "scalar", "integer", "integers")
        self.numbers += [f"{name}_columns" for name in self.prepared]
        self._worded = [p["name"] for p in parameters if p["words"] and _TYPES[p["kind"]] != "str"]
        self.types: dict[str, str] = {}
        for p in parameters:
            name, mark = p["name"], "" if p["required"] and p["name"] not in self._worded else "?"
            if name in self.prepared:
                self.types |= {name + suffix: kind + mark for suffix, kind in PATTERN_SLOTS.items()}
                self.types |= dict.fromkeys(self.prepared[name], "Tensor" + mark)
            elif p["mutated"]:
                self.types[name] = f"Tensor(m{self.mutated.index(name)}!){mark}"
            elif p["kind"] in _TYPES:
                self.types[name] = _TYPES[p["kind"]] + mark
        self.types |= dict.fromkeys(["kernel", *(name + _WORD for name in self._worded)], "str?")
        self.slots = list(self.types)
        self.schema_names = [slot + "_" * (slot in _RESERVED) for slot in self.slots]

    def schema(self, name: str, types: Mapping[str, str], results: int) -> str:
        last_required = max((i for i, kind in enumerate(types.values()) if kind[-1] != "?"), default=-1)
        slots = [
            f"{kind} {slot}{'_' * (slot in _RESERVED)}{'=None' * (i > last_required)}"
            for i, (slot, kind) in enumerate(types.items())
        ]
        returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        return f"{name}({', '.join(slots)}) -> {returned}"

    def canonical(self, arguments: Mapping[str, Any]) -> Arguments:
        """Converts lists and dtypes to the types that the schema expects."""
        changed = dict(arguments)
        for name in self._lists:
            if name in changed and not isinstance(changed[name], list | tuple | str):
                changed[name] = [changed[name]]
        for name in self._dtypes:
            if name in changed:
                changed[name] = getattr(torch, dtype_name(changed[name]), changed[name])
        return changed

    def call(self, overload: Any, types: Mapping[str, str], arguments: Mapping[str, Any]) -> Any:
        """Calls an overload through PyTorch's dispatcher."""
        result = overload(*self.pack(arguments, types))
        if self.numbers and compat.is_jit_tracing():
            tracing.reconnect(overload, types, self.canonical(arguments))
        return result

    def pack(self, arguments: Mapping[str, Any], slots: Iterable[str] | None = None) -> list[Any]:
        """Lists the arguments in the schema's order."""
        changed = self.canonical(arguments)
        for name in self.numbers:
            if name in changed:
                changed[name] = _plain(changed[name])
        for name in self._worded:
            if isinstance(changed.get(name), str):
                changed[name + _WORD] = changed.pop(name)
        return list(map(changed.get, slots or self.slots))

    def unpack(self, packed: Sequence[Any], slots: Iterable[str] | None = None) -> Arguments:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        arguments = {slot: x for slot, x in zip(slots or self.slots, packed, strict=False) if x is not None}
        for name in self._worded:
            if name + _WORD in arguments:
                arguments[name] = arguments.pop(name + _WORD)
        return arguments

    def results(self, result: Any) -> dict[str, torch.Tensor]:
        """Names the tensors that a call returned."""
        return dict(zip(self.outputs, as_tuple(result), strict=True))

    def tensors(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {name: arguments[name] for name in self.inputs if name in arguments}

    def with_patterns(self, arguments: Mapping[str, Any], make: Callable[..., object]) -> Arguments:
        """Each prepared argument is made from its slots, and takes their place."""
        joined = dict(arguments)
        for name in self.prepared:
            if f"{name}_indptr" in joined:
                joined[name] = make(*(joined.pop(name + suffix) for suffix in PATTERN_SLOTS))
        return joined


def as_result(results: Iterable[Any]) -> Any:
    """None, one tensor or a tuple, as a call returns them."""
    results = tuple(results)
    return results if len(results) > 1 else next(iter(results), None)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """The inverse of `as_result`."""
    return result if isinstance(result, tuple) else () if result is None else (result,)
