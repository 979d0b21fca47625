"""Which `use` a thread is under.

PyTorch keeps that with the thread's dispatch keys. So it goes to autograd's threads too, and the engine puts
it back after each node.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from opsmith._torch import compat, modes

#: PyTorch reserves these keys for another library, and has no kernels at them. The first is below autograd,
#: autocast and `torch.func`, and just above dispatch modes and subclasses. The second is above autograd.
BELOW_AUTOGRAD, ABOVE_AUTOGRAD = KEY_NAMES = "Fake", "DeferredInit"
KEYS = tuple(map(compat.parse_dispatch_key, KEY_NAMES))
_ALL_KEYS = compat.DispatchKeySet(KEYS[0]).add(KEYS[1])
_NAME = "opsmith_use"
Function = TypeVar("Function", bound=Callable[..., Any])


class Scope(NamedTuple):
    router: Any
    #: What a node's backward pass inherits from its forward, besides the thread's own modes.
    inherited: modes.Modes = modes.DEFAULTS


def current() -> Scope | None:
    try:
        scope: Scope | None = compat.thread_object(_NAME)
    except RuntimeError:  # this thread has never had one
        return None
    return scope


def is_routing() -> bool:
    return bool(compat.is_dispatch_key_included(KEYS[0]) and not compat.is_dispatch_key_excluded(KEYS[0]))


def _storing_steals_a_reference() -> bool:
    """PyTorch 2.11 releases the thread's object without having taken a reference to it."""
    probe = object()
    before = sys.getrefcount(probe)
    compat.set_thread_object("opsmith_probe", probe)
    if steals := sys.getrefcount(probe) == before:
        _add_reference(probe)
    return steals


_add_reference = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_STEALS = _storing_steals_a_reference()


def switch_to(scope: Scope | None) -> None:
    if _STEALS:
        _add_reference(scope)
    compat.set_thread_object(_NAME, scope)
    for key in KEYS:
        compat.set_dispatch_key_included(key, scope is not None)


def call_unrouted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with compat.ExcludeDispatchKeys(_ALL_KEYS):
        return function(*args, **kwargs)


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo out of a function that PyTorch calls, and out of all that it calls, at no cost per call."""
    skip = compat.FrameAction.SKIP
    compat.set_frame_strategy(function.__code__, compat.FrameStrategy(skip, skip))
    return function
