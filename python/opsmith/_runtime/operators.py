"""Finding the engine's operator behind a name or a callable."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from opsmith._runtime.native import core

Function = TypeVar("Function", bound=Callable[..., Any])
#: Takes a function's arguments, and gives the operator that would do most of its work, with that one's.
MainCall = Callable[..., tuple[str, dict[str, Any]]]


def stands_for(name: str, main_call: MainCall | None = None) -> Callable[[Function], Function]:
    """Marks one of Opsmith's functions whose operator has another name, or that chooses among several."""

    def mark(function: Function) -> Function:
        vars(function).update(_operator=core.find_operator(name), _main_call=main_call)
        return function

    return mark


def operator_of(target: object) -> core.Operator:
    """The operator that a name, one of Opsmith's functions or a loaded callable stands for."""
    if isinstance(target, core.Operator):
        return target
    if isinstance(target, str):
        return core.find_operator(target)
    if isinstance(operator := getattr(target, "_operator", None), core.Operator):
        return operator
    if isinstance(target, FunctionType) and target.__module__.startswith("opsmith."):
        return core.find_operator(target.__name__)
    raise TypeError(f"{target!r} is not an Opsmith operator or the name of one")


def selects(selector: str, kernel: str) -> bool:
    """Whether a value of `kernel=`, apart from its settings, names this kernel or its family."""
    return selector.partition(":")[0] in (kernel, kernel.partition(".")[0])


def has_kernel(operator: object, selector: str) -> bool:
    return any(selects(selector, name) for name in kernels(operator))


def kernels(operator: object) -> list[str]:
    """The names of an operator's kernels, for any device."""
    return [kernel.name for kernel in operator_of(operator).kernels()]
