"""Finding the engine's operator behind a name or a callable."""

from types import FunctionType

from opsmith._native import core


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


def kernels(operator: object) -> list[str]:
    """The names of an operator's kernels, for any device."""
    return [kernel.name for kernel in operator_of(operator).kernels()]
