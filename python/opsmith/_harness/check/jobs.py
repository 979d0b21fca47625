"""Finds the operators, subjects, cases and dtypes that a request covers."""

import inspect
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from opsmith._harness.check.request import Request
from opsmith._harness.check.shrink import growing
from opsmith._harness.declaration import Declaration
from opsmith._harness.subjects import FunctionSubject, KernelSubject, Subject, convention_like
from opsmith._harness.targets import kernels_of, resolve, selected
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.native import core
from opsmith._runtime.operators import operator_of
from opsmith._spec.discovery import run_file, spec_of
from opsmith._spec.operand import torch_dtype
from opsmith._spec.parsing import parse_case
from opsmith.spec import Case, Spec

_USUAL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Job:
    """A job's subjects share a spec, and so their data and references."""

    operator: str
    spec: Spec
    subjects: Sequence[Subject]
    cases: list[Case]
    dtypes: list[torch.dtype]
    declaration: Declaration
    #: (configuration, dtype, case) -> a command that checks just that
    reproduce: Callable[[str, torch.dtype, Case], str]


def jobs_for(request: Request) -> list[Job]:
    if request.like is not None:
        return [_callable_job(request)]
    try:
        kernels = kernels_of(request.target)
    except TypeError as error:
        if callable(request.target):
            raise TypeError(f"{error}: say what it computes, as in like='matmul'") from None
        raise
    if request.operator:
        names = dict.fromkeys(op.name for op, _ in kernels)
        if not (kernels := [(op, k) for op, k in kernels if op.name == request.operator]):
            raise ValueError(f"operator is {request.operator!r}, which is not one of {', '.join(names)}")
    chosen = selected([kernel for _, kernel in kernels], request.kernel)
    kernels = [(op, kernel) for op, kernel in kernels if kernel in chosen]
    groups: dict[tuple[str, str], list[core.Kernel]] = {}
    for op, kernel in kernels:
        if request.device.startswith(kernel.device):
            groups.setdefault((op.name, kernel.source), []).append(kernel)
    by_name = {op.name: op for op, _ in kernels}
    return [_kernel_job(request, by_name[name], group) for (name, _), group in groups.items()]


def _kernel_job(request: Request, operator: core.Operator, kernels: list[core.Kernel]) -> Job:
    source = kernels[0].source
    spec = spec_of(operator, source)
    settings = "".join((request.kernel or "").partition(":")[1:])

    served = {op.name for op in core.operators() if source and any(k.source == source for k in op.kernels())}
    which = ["--operator", operator.name] if len(served) > 1 else []

    def reproduce(config: str, dtype: torch.dtype, case: Case) -> str:
        return _command(request, [source or operator.name, *which, "--kernel", config], dtype, case)

    subjects = [KernelSubject(kernel.name, operator, kernel.name + settings) for kernel in kernels]
    dtypes, cases = _dtypes(request, spec.dtypes), _cases(request, operator, spec)
    return Job(operator.name, spec, subjects, cases, dtypes, Declaration.of(operator), reproduce)


def _callable_job(request: Request) -> Job:
    function = _function_at(request.target) if isinstance(request.target, str) else request.target
    if not callable(function):
        raise TypeError(f"with like=, the target must be a Python callable, but it is {function!r}")
    if request.kernel:
        raise ValueError(f"kernel is {request.kernel!r}, but a Python callable has no kernels to choose from")
    like = request.like
    if isinstance(like, str) and ".py:" in like:
        like = _function_at(like)
    operator = None if isinstance(like, Spec) else _only_operator(like)
    spec = like if operator is None else spec_of(operator)
    name = getattr(function, "__name__", type(function).__name__)
    place = request.target if isinstance(request.target, str) else _place_of(function)
    like_text = (operator.source or operator.name) if operator else request.like

    def reproduce(_config: str, dtype: torch.dtype, case: Case) -> str:
        if place and isinstance(like_text, str):
            return _command(request, [place, "--like", like_text], dtype, case)
        return (
            f"opsmith.check({name if name.isidentifier() else 'function'}, "
            f"like={repr(like_text) if isinstance(like_text, str) else 'spec'}, device={request.device!r}, "
            f"dtypes=[{dtype_name(dtype)!r}], seed={request.seed}, cases=[{str(case)!r}])"
        )

    borrowed = [dtype for dtype in spec.dtypes if dtype in _USUAL_DTYPES] if operator else []
    subjects = [FunctionSubject(name, function, partial(convention_like, spec.reference, function))]
    cases, dtypes = _cases(request, operator, spec), _dtypes(request, borrowed or spec.dtypes)
    operator_name = operator.name if operator else ""
    return Job(operator_name, spec, subjects, cases, dtypes, Declaration.of(operator), reproduce)


def _only_operator(like: object) -> core.Operator:
    operators = resolve(like) if isinstance(like, str | os.PathLike | ModuleType) else [operator_of(like)]
    if len(operators) > 1:
        raise ValueError(f"like is {like!r}, which has several operators, but must be one")
    return operators[0]


def _function_at(place: str) -> Any:
    path, _, name = place.rpartition(":")
    if not path.endswith(".py"):
        raise ValueError(f"the target is {place!r}, but with --like it must be FILE.py:FUNCTION")
    if not hasattr(module := run_file(Path(path)), name):
        raise ValueError(f"{path} doesn't define {name}")
    return getattr(module, name)


def _place_of(function: Any) -> str:
    """Returns FILE.py:FUNCTION, if the command line could find the function there."""
    if not inspect.isfunction(function) or function.__globals__.get(function.__name__) != function:
        return ""
    file = function.__code__.co_filename
    return f"{file}:{function.__name__}" if file.endswith(".py") and Path(file).is_file() else ""


def _dtypes(request: Request, default: Sequence[object]) -> list[torch.dtype]:
    return list(dict.fromkeys(map(torch_dtype, default if request.dtypes is None else request.dtypes)))


def _cases(request: Request, operator: core.Operator | None, spec: Spec) -> list[Case]:
    if request.cases is None:
        return list(spec.cases)
    for case in request.cases:
        if not isinstance(case, Case | str):
            raise TypeError(f"cases holds {case!r}, but must hold Case objects or text such as '64x32,32x16'")
    cases = [case if isinstance(case, Case) else parse_case(case, operator, spec) for case in request.cases]
    return [part for case in cases for part in growing(case)] if request.growing else cases


def _command(request: Request, subject: list[str], dtype: torch.dtype, case: Case) -> str:
    options = ["--device", request.device, "--dtype", dtype_name(dtype), "--seed", str(request.seed)]
    sanitize = ["--sanitize"] if request.sanitizer else []
    return shlex.join(["opsmith", "check", *subject, *options, "--shape", str(case), *sanitize])
