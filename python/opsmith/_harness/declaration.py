"""What the harness knows about an operator's arguments. All of it comes from the operator's declaration."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.native import core
from opsmith._runtime.random import fill
from opsmith._spec.case import Arguments, Case
from opsmith._spec.operand import distinct_elements


def as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]


@dataclass(frozen=True)
class Declaration:
    """Each tuple holds parameters' names. The defaults describe a function that has no operator."""

    operator: core.Operator | None = None
    outputs: tuple[str, ...] = ("out",)
    saved: tuple[str, ...] = ()
    without_gradient: tuple[str, ...] = ()
    mutated: tuple[str, ...] = ()
    packed: tuple[str, ...] = ()
    prepared: tuple[str, ...] = ()
    dtype_options: tuple[str, ...] = ()

    @staticmethod
    def of(operator: core.Operator | None) -> "Declaration":
        if operator is None:
            return Declaration()
        parameters: list[Any] = operator.parameters

        def named(field: str, *values: object) -> tuple[str, ...]:
            return tuple(p["name"] for p in parameters if (p[field] in values if values else p[field]))

        return Declaration(
            operator,
            outputs=named("kind", "output"),
            saved=named("saved"),
            without_gradient=named("has_gradient", False),
            mutated=named("mutated"),
            packed=named("packed_bits"),
            prepared=named("kind", "prepared"),
            dtype_options=named("kind", "dtype"),
        )

    @property
    def is_built_in(self) -> bool:
        return self.operator is not None and not self.operator.source

    def outputs_of(self, arguments: Mapping[str, Any]) -> list[str]:
        """A call returns an output that is saved for backward only if it asks for it."""
        asked = [name for name, value in arguments.items() if value is not None and value is not False]
        return [name for name in self.outputs if name not in self.saved or name in asked]

    def mutated_in(self, arguments: Mapping[str, Any]) -> list[str]:
        return [name for name in self.mutated if arguments.get(name) is not None]

    def returned(self, value: Any, arguments: Mapping[str, Any]) -> list[Any]:
        """Lists a function's outputs. It may return saved ones unasked, or anything if there are none."""
        found = as_list(value) if self.outputs else []
        if len(found) != len(self.outputs):
            return found
        wanted = self.outputs_of(arguments)
        return [each for name, each in zip(self.outputs, found, strict=True) if name in wanted]

    def results(self, value: Any, arguments: Mapping[str, Any]) -> list[Any]:
        """Lists all that a call has computed: its outputs, and then the inputs that it mutated."""
        return self.returned(value, arguments) + [arguments[name] for name in self.mutated_in(arguments)]

    def draw_integers(self, case: Case, tensors: Arguments, seed: int) -> None:
        """Gives valid values to inputs that are packed or have an index range, unless the case fills them."""
        free = [
            name
            for name, operand in case._operands().items()
            if not operand._has_own_values
            and name not in self.outputs
            and "int" in dtype_name(tensors[name].dtype)
        ]
        if not free or self.operator is None:
            return
        try:
            ranges = self.operator.describe(**case._bind(tensors))["index_ranges"]
        except (ValueError, TypeError):  # Whoever makes the call reports why it is invalid.
            return
        for index, name in enumerate(free):
            tensor, own_seed = tensors[name], (seed * 64 + index) % 2**64
            if name in ranges:
                core.fill_indices(tensor, ranges[name][0], ranges[name][1], own_seed)
            elif name in self.packed and not isinstance(tensor, core.Tensor):  # The autotuner draws its own.
                _fill_bits(distinct_elements(tensor), own_seed)


def _fill_bits(tensor: Any, seed: int) -> None:
    import torch

    words = tensor.new_empty(tensor.numel())
    fill(words.view(torch.uint8), "small_integers", seed=seed, low=0, high=255)
    tensor.copy_(words.view(tensor.shape))
