"""From what a user names to the operators that it stands for."""

import os
from pathlib import Path
from types import ModuleType

from opsmith._jit.load import load
from opsmith._runtime.native import core
from opsmith._runtime.operators import Function, operator_of


def resolve(target: object) -> list[core.Operator]:
    """The operators behind a name, a callable, a loaded module, or a path, which is loaded.

    A path or module also gives the operators that it only adds kernels to. A string is an operator's name
    before it is a path.
    """
    if isinstance(target, os.PathLike) or (isinstance(target, str) and _is_path(target)):
        target = load(target)
    if isinstance(target, ModuleType):
        if found := [value._operator for value in vars(target).values() if isinstance(value, Function)]:
            return found
        raise TypeError(f"module {target.__name__} did not come from opsmith.load")
    return [operator_of(target)]


def source_of(target: object) -> str:
    """What the kernels of a path or a loaded module have as their `source`. Empty for any other target."""
    if isinstance(target, os.PathLike) or (isinstance(target, str) and _is_path(target)):
        return str(Path(target).expanduser().resolve())
    return str(getattr(target, "_source", "")) if isinstance(target, ModuleType) else ""


def kernels_of(target: object) -> list[tuple[core.Operator, core.Kernel]]:
    """An operator's kernels, or just those that a path or a loaded module defines."""
    source = source_of(target)
    found = [(operator, kernel) for operator in resolve(target) for kernel in operator.kernels()]
    return [(operator, kernel) for operator, kernel in found if kernel.source == source or not source]


def _is_path(text: str) -> bool:
    if not text or any(operator.name == text for operator in core.operators()):
        return False
    return not text.isidentifier() or Path(text).exists()
