"""An operator's declaration as a schema, and its arguments on either side of PyTorch's dispatcher."""

import keyword
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch

from opsmith._frameworks import dtype_name
from opsmith._native import core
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


class Signature:
    """The schema has the parameters but the outputs, then `kernel`, then a string for each that takes words
    besides numbers, as `padding` does."""

    def __init__(self, operator: core.Operator) -> None:
        parameters = operator.parameters

        def named(*kinds: str) -> list[str]:
            return [p["name"] for p in parameters if p["kind"] in kinds]

        self.declared = [p["name"] for p in parameters] + ["kernel"]
        self.inputs, self.outputs = named("input", "part"), named("output")
        #: Each prepared parameter, with the inputs that are its attributes, such as a matrix's values.
        self.prepared = {
            owner: [part for part in named("part") if part.startswith(f"{owner}_")]
            for owner in named("prepared")
        }
        self.required = {p["name"] for p in parameters if p["required"] and p["kind"] != "prepared"}
        self.positional = named(*_TYPES, "prepared")
        self._dtypes, self._lists = named("dtype"), named("integers")
        self._numbers = named("real", "scalar")
        self._worded = [p["name"] for p in parameters if p["words"] and _TYPES[p["kind"]] != "str"]
        self._types: dict[str, str] = {}
        for p in parameters:
            name, mark = p["name"], "" if p["required"] and p["name"] not in self._worded else "?"
            if name in self.prepared:
                self._types |= {name + suffix: kind + mark for suffix, kind in PATTERN_SLOTS.items()}
                self._types |= dict.fromkeys(self.prepared[name], "Tensor" + mark)
            elif p["kind"] in _TYPES:
                self._types[name] = _TYPES[p["kind"]] + mark
        self._types |= dict.fromkeys(["kernel", *(name + _WORD for name in self._worded)], "str?")
        self.slots = list(self._types)
        self.schema_names = [slot + "_" * (slot in _RESERVED) for slot in self.slots]
        self._first_word = len(self.slots) - len(self._worded)
        self._declared_order = itemgetter(
            *(self.slots.index(x) if x in self.slots else -1 for x in self.declared)
        )

    def schema(self, name: str) -> str:
        last_required = max((i for i, kind in enumerate(self._types.values()) if kind[-1] != "?"), default=-1)
        slots = [
            f"{kind} {slot}{'=None' * (i > last_required)}"
            for i, (slot, kind) in enumerate(zip(self.schema_names, self._types.values(), strict=True))
        ]
        results = ", ".join(["Tensor"] * len(self.outputs))
        return f"{name}({', '.join(slots)}) -> {results if len(self.outputs) == 1 else f'({results})'}"

    def canonical(self, arguments: Mapping[str, Any]) -> Arguments:
        """With lists and dtypes as the schema has them."""
        changed = dict(arguments)
        for name in self._lists:
            if name in changed and not isinstance(changed[name], list | tuple | str):
                changed[name] = [changed[name]]
        for name in self._dtypes:
            if name in changed:
                changed[name] = getattr(torch, dtype_name(changed[name]), changed[name])
        return changed

    def pack(self, arguments: Mapping[str, Any]) -> list[Any]:
        """In the schema's order."""
        changed = self.canonical(arguments)
        for name in self._numbers:
            if getattr(changed.get(name), "shape", None) == ():  # a tensor's or NumPy's scalar
                changed[name] = changed[name].item()
        for name in self._worded:
            if isinstance(changed.get(name), str):
                changed[name + _WORD] = changed.pop(name)
        return list(map(changed.get, self.slots))

    def unpack(self, packed: Sequence[Any]) -> Arguments:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        arguments = {slot: x for slot, x in zip(self.slots, packed, strict=False) if x is not None}
        for name in self._worded:
            if name + _WORD in arguments:
                arguments[name] = arguments.pop(name + _WORD)
        return arguments

    def in_declared_order(self, packed: tuple[Any, ...]) -> Sequence[Any] | None:
        """A quick way past `unpack`, for all of the slots, if none has a word or a pattern."""
        if len(packed) < len(self.slots) or self.prepared or any(packed[self._first_word :]):
            return None
        ordered: Sequence[Any] = self._declared_order((*packed, None))
        return ordered

    def tensors(self, arguments: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {name: arguments[name] for name in self.inputs if name in arguments}

    def with_patterns(self, arguments: Mapping[str, Any], make: Callable[..., object]) -> Arguments:
        """Each prepared argument is made from its slots, and takes their place."""
        joined = dict(arguments)
        for name in self.prepared:
            if f"{name}_indptr" in joined:
                joined[name] = make(*(joined.pop(name + suffix) for suffix in PATTERN_SLOTS))
        return joined
