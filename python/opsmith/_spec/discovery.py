"""Finding an operator's spec, and calling the functions in it."""

import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from opsmith._runtime.files import read_bytes
from opsmith._runtime.native import core
from opsmith._runtime.operators import family_module, operator_of
from opsmith._runtime.paths import spec_path
from opsmith.spec import Spec


def spec_of(operator: object, source: str = "") -> Spec:
    """An operator's spec. Given the `source` of a loaded kernel, a spec that lies there comes first."""
    op = operator_of(operator)
    if source and (path := spec_path(source)).is_file() and (spec := _find(path, op.name)):
        return spec
    if not op.source:
        built_in: Spec = getattr(family_module(op, "spec"), op.name)
        return built_in
    if not (path := spec_path(op.source)).is_file():
        raise ValueError(f"{op.name} has no spec: write {path}, with `spec = opsmith.spec.Spec(...)`")
    if spec := _find(path, op.name):
        return spec
    raise ValueError(f"{path} must define an opsmith.spec.Spec named `spec` or `{op.name}`")


def spec_if_any(operator: core.Operator, source: str = "") -> Spec | None:
    if operator.source and not any(spec_path(each).is_file() for each in (operator.source, source) if each):
        return None
    return spec_of(operator, source)


def run_file(path: Path) -> types.ModuleType:
    """A user's Python file as a module. It runs again only when its content has changed."""
    return _run(path.resolve(), read_bytes(path))


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Calls one of a spec's functions, which may leave `precision` and `out` out of its parameters."""
    return function(**arguments_for(function, arguments))


def arguments_for(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    unwanted = {"precision", "out"} - _parameter_names(function)
    return {name: value for name, value in arguments.items() if name not in unwanted}


@functools.lru_cache(maxsize=256)
def _parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    try:
        return frozenset(inspect.signature(function).parameters)
    except ValueError:  # PyTorch's builtins have no signature
        return frozenset()


def _find(path: Path, name: str) -> Spec | None:
    defined = vars(run_file(path))
    return next((defined[key] for key in (name, "spec") if isinstance(defined.get(key), Spec)), None)


@functools.lru_cache(maxsize=64)
def _run(path: Path, content: bytes) -> types.ModuleType:
    module = types.ModuleType(f"_opsmith_file_{abs(hash((path, content))):x}")
    module.__file__ = str(path)
    # As a package, it can import its neighbours by `from .cases import ...`, whatever others are called.
    module.__package__, module.__path__ = module.__name__, [str(path.parent)]
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # and as a script can
    try:
        exec(compile(content, path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[module.__name__]
        if b"\0" in content:
            raise ValueError(f"{path} isn't UTF-8 text: save it as UTF-8") from None
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        place = f"{path}:{lines[-1]}" if lines else path
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
    return module
