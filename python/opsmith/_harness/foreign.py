"""Finds a function that isn't Opsmith's, with its reference and its examples, in a user's files."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opsmith._harness.targets import resolve
from opsmith._jit.options import BuildOptions
from opsmith._runtime.native import core
from opsmith._runtime.operators import is_ours, operator_of
from opsmith._spec.discovery import Spec, run_file


@dataclass(frozen=True)
class Foreign:
    name: str
    function: Callable[..., Any]
    like: Spec | core.Operator | Callable[..., Any]
    examples: Any = None
    compare: Any = None


def find(target: object, like: object, examples: object, device: str, build: BuildOptions) -> Foreign:
    """A target in a file takes what isn't given from that file's `reference`, `examples` and `compare`."""
    build.expect_none(target)
    defined: dict[str, Any] = {}
    if isinstance(target, str):
        if target.endswith(".py"):
            return _kernelbench(target, like, device)
        defined, target = vars(_file_of(target)), _object_at(target)
    if not callable(target):
        raise TypeError(f"with like=, the target must be a Python callable, but it is {target!r}")
    if isinstance(like, str) and ".py:" in like:
        defined, like = vars(_file_of(like)) | defined, _object_at(like)
    if like is None and (like := defined.get("reference", defined.get("spec"))) is None:
        raise ValueError("the file defines no `reference`, so give --like an operator or FILE.py:REFERENCE")
    name = getattr(target, "__name__", type(target).__name__)
    if isinstance(like, Spec):
        return Foreign(name, target, like, examples)
    if not callable(like) or is_ours(like):
        return Foreign(name, target, _only_operator(like), examples)
    examples = _object_at(examples) if isinstance(examples, str) else examples
    examples = defined.get("examples") if examples is None else examples
    return Foreign(name, target, like, examples() if callable(examples) else examples, defined.get("compare"))


def _kernelbench(answer: str, problem: object, device: str) -> Foreign:
    """An answer has `ModelNew`. `Model` and its inputs are in that file, or in the one given as `like`."""
    if problem is not None and not str(problem).endswith(".py"):
        raise ValueError(f"the target is {answer!r}, but with --like it must be FILE.py:FUNCTION")
    own = vars(run_file(Path(answer)))
    defined = own if problem is None else vars(run_file(Path(str(problem))))
    wanted = {"ModelNew": own, "Model": defined, "get_inputs": defined, "get_init_inputs": defined}
    if missing := [name for name, place in wanted.items() if name not in place]:
        raise ValueError(
            f"name a function as {answer}:FUNCTION. For a KernelBench answer, it lacks {', '.join(missing)}"
        )

    def seeded(name: str, *arguments: Any) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            try:
                return wanted[name][name](*arguments)
            except Exception as error:
                raise ValueError(f"{name} raised {type(error).__name__}: {error}") from error

    ours, theirs = (
        seeded(name, *seeded("get_init_inputs")).to(device).eval() for name in ("ModelNew", "Model")
    )
    inputs = tuple(x.to(device) if isinstance(x, torch.Tensor) else x for x in seeded("get_inputs"))
    return Foreign("ModelNew", ours, theirs, [inputs])


def _file_of(place: str) -> ModuleType:
    if not (path := place.rpartition(":")[0]).endswith(".py"):
        raise ValueError(f"{place!r} names no Python object: with --like it must be FILE.py:FUNCTION")
    return run_file(Path(path))


def _object_at(place: str) -> Any:
    path, _, name = place.rpartition(":")
    if not hasattr(module := _file_of(place), name):
        raise ValueError(f"{path} doesn't define {name}")
    return getattr(module, name)


def _only_operator(like: object) -> core.Operator:
    operators = resolve(like) if isinstance(like, str | os.PathLike | ModuleType) else [operator_of(like)]
    if len(operators) > 1:
        raise ValueError(f"like is {like!r}, which has several operators, but must be one")
    return operators[0]
