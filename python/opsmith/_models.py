"""Whole PyTorch models. Nothing here imports PyTorch: opsmith._torch follows once something else has."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from opsmith._imports import when_imported
from opsmith._native import core
from opsmith._operators import operator_of

_functions: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()
_steps: list[Callable[[Callable[..., Any]], None]] = []


def watch_for_torch(*functions: Callable[..., Any]) -> None:
    """Introduces the built-in operators, and these functions of theirs, to PyTorch once it is imported."""
    _functions.update(functions)
    when_imported("torch", _meet_torch)
    when_imported("torch._dynamo", _meet_dynamo)


def introduce(function: Callable[..., Any]) -> None:
    """The same for the function of an operator that is loaded later."""
    _functions.add(function)
    for step in _steps:
        step(function)


def _meet_torch() -> None:
    try:
        from opsmith._torch import handover, library

        core.watch_torch(handover.take)
        for operator in core.operators():
            library.registered(operator)
    except (ImportError, AttributeError, RuntimeError) as error:  # `import torch` must go on working
        warnings.warn(f"Opsmith's operators can't be registered with this PyTorch: {error}", stacklevel=2)
    else:
        _for_every_function(lambda function: library.registered(operator_of(function)))


def _meet_dynamo() -> None:
    import torch

    # Dynamo then calls them with fake tensors, which are handed over to the registered operators.
    _for_every_function(torch.compiler.allow_in_graph)


def _for_every_function(step: Callable[[Callable[..., Any]], Any]) -> None:
    _steps.append(step)
    for function in list(_functions):
        step(function)
