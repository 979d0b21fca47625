"""What a model's Python code says of the paths that an example doesn't take."""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

from torch import nn

_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF"}
_SETUP = ("__init__", "init_weights", "_init_weights", "reset_parameters", "_reset_parameters", "extra_repr")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_pytorchs(module_name: str) -> bool:
    return module_name.partition(".")[0] == "torch"


@functools.lru_cache(4096)
def is_straight_line(code: CodeType) -> bool:
    """Whether it has no branch, loop, handler or computed subscript, and stores nothing but its locals."""
    for before, step in pairwise(dis.get_instructions(code)):
        subscript = step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
        # Python 3.11 takes a slice as a subscript too.
        if subscript and before.opname not in ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_SLICE"):
            return False
        if step.opcode in dis.hasjrel or step.opname in _STORES:
            return False
    return not code.co_exceptiontable


def used_elsewhere(model: nn.Module) -> set[nn.Module]:
    """The submodules that the model's methods call in several places, or do more with than call."""
    calls: Counter[nn.Module] = Counter()
    found: set[nn.Module] = set()
    for owner in model.modules():
        for code, receiver in _methods(type(owner)):
            if not owner._modules.keys().isdisjoint(code.co_names):
                for module, is_call in _references(owner, code, receiver):
                    # A grandchild's own parent calls it too.
                    calls[module] += 1 if module in owner._modules.values() else 2
                    found.update(() if is_call else with_parts(module))
    return found | {module for module, count in calls.items() if count > 1}


def with_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module and its children, and the children of those that are only containers."""
    yield module
    for child in module.children():
        yield from with_parts(child) if isinstance(child, _CONTAINERS) else [child]


def _methods(kind: type) -> Iterator[tuple[CodeType, str]]:
    """The code of each, and of the functions inside it, with its name for `self`."""
    for base in kind.__mro__:
        for name, member in () if is_pytorchs(base.__module__) else vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if name not in _SETUP and inspect.isfunction(function):
                code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                yield from ((each, receiver) for receiver in code.co_varnames[:1] for each in _nested(code))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _references(owner: nn.Module, code: CodeType, receiver: str) -> Iterator[tuple[nn.Module, bool]]:
    """The submodule that each `self.a.b` reaches, and whether it is called there."""
    reached: nn.Module | None = None
    for step in dis.get_instructions(code):
        if step.opname == "EXTENDED_ARG":
            continue
        if reached is not None and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            child = reached._modules.get(step.argval)
            if child is not None and (step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr):
                yield child, True
                reached = None
                continue
            if child is not None:
                reached = child
                continue
        if reached is not None and reached is not owner:
            yield reached, False
        # One instruction may load two variables, the second of which ends on top.
        loaded = step.argval[-1:] if isinstance(step.argval, tuple) else (step.argval,)
        is_load = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        reached = owner if is_load and loaded == (receiver,) else None
