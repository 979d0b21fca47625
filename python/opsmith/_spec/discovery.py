"""The Spec class, and the functions that find an operator's spec and call what it holds."""

import dataclasses
import functools
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import torch

from opsmith._runtime.files import read_bytes
from opsmith._runtime.native import core
from opsmith._runtime.operators import family_module, operator_of
from opsmith._runtime.paths import spec_path
from opsmith._spec.case import Case
from opsmith._spec.operand import torch_dtype


@dataclass(frozen=True)
class ErrorScale:
    """What each element's rounding errors are proportional to. Tensors broadcast to the result."""

    #: The sum of the magnitudes of the terms that make up the element: |A|·|B| for a product.
    summed: torch.Tensor
    #: How many terms that is, at most.
    terms: int
    #: For a fused operator, the total magnitude of the values that unfused stages would store, and so round.
    stages: torch.Tensor | float = 0.0


@dataclass(frozen=True)
class Variant:
    """A kernel for `opsmith tune --extended` to compile and autotune."""

    #: "family" or "family.variant". The source gets it as the string KERNEL_NAME.
    name: str
    #: With `defines`, as `opsmith.load` takes them.
    source: str | os.PathLike[str]
    defines: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)?", self.name, re.ASCII):
            raise ValueError(f"name is {self.name!r}, but must be family or family.variant")


@dataclass(frozen=True)
class Spec:
    #: The operator in PyTorch, with the same parameter names. It needn't take `precision` or outputs. To get
    #: the true answer it is called with floating tensors as float64, and without options that are dtypes.
    reference: Callable[..., Any]
    cases: Sequence[Case]
    dtypes: Sequence[object] = (torch.float32,)
    _: KW_ONLY
    #: Takes the result's gradient, and by name any arguments, outputs and `needs`, the names of the inputs
    #: that want a gradient. It gives {input's name: gradient}.
    backward: Callable[..., Mapping[str, torch.Tensor | None]] | None = None
    #: Called as the float64 reference is. Without it, bounds come from PyTorch's own error at the dtype.
    error_scale: Callable[..., ErrorScale | Sequence[ErrorScale]] | None = None
    #: Called as the reference is. Where it gives False, the case counts as declined.
    accepts: Callable[..., bool] | None = None
    #: The arguments for which the operator is specified only on finite values.
    finite: Collection[str] = ()
    #: Called with a kernel's name and a Case. Where it gives True, that kernel gets only finite values.
    needs_finite: Callable[[str, Case], bool] | None = None
    #: The case that bare sizes on the command line stand for, as in `--shape 64x32x16`. It is also given,
    #: by name, any sparse matrix that comes with them.
    from_sizes: Callable[..., Case] | None = None
    #: Baselines for `bench`, called as the reference is. One named "torch" is timed in the reference's place.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: What `bench` times by default.
    benchmarks: Sequence[Case] = ()
    #: Called as the reference is, on tensors whose values mean nothing: the variants worth trying on them.
    extended: Callable[..., Iterable[Variant]] | None = None
    #: The operator's kernels that wrap a vendor's library. `bench` times their first algorithms as peers.
    vendor_kernels: Collection[str] = ()
    #: Comparisons of your own, by a result's index, or one for all. Each takes the result, the reference's,
    #: and by name any arguments. It gives True, a mask of the right elements, or None unless it raises.
    compare: Callable[..., Any] | Mapping[int, Callable[..., Any]] = field(default_factory=dict)
    #: Makes one realistic case from a random generator, for `bench --draw`. Several such functions, by the
    #: name of their kind of problem, are equally likely.
    draw: Callable[[Random], Case] | Mapping[str, Callable[[Random], Case]] | None = None
    #: A built-in operator's weight in the mix that `bench --draw` takes when it has no target.
    draw_weight: float = 0

    def __post_init__(self) -> None:
        if not callable(self.reference):
            raise TypeError(f"reference is {self.reference!r}, but must be a function")
        if self.backward is not None and not callable(self.backward):
            raise TypeError(f"backward is {self.backward!r}, but must be a function")
        each = self.compare.items() if isinstance(self.compare, Mapping) else [(0, self.compare)]
        if not all(isinstance(index, int) and callable(function) for index, function in each):
            raise TypeError(f"compare is {self.compare!r}, but must be a function, or functions by index")
        draws = self.draw.values() if isinstance(self.draw, Mapping) else [self.draw]
        if self.draw is not None and not all(map(callable, draws)):
            raise TypeError(f"draw is {self.draw!r}, but must be a function, or functions by name")
        if isinstance(self.dtypes, str | torch.dtype):
            raise TypeError(f"dtypes is {self.dtypes!r}, but must be a list")
        object.__setattr__(self, "dtypes", tuple(map(torch_dtype, self.dtypes)))
        for name in ("cases", "benchmarks"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
            for case in getattr(self, name):
                if not isinstance(case, Case):
                    raise TypeError(f"{name} holds {case!r}, but must hold only Case objects")

    @staticmethod
    def like(operator: object, **changes: Any) -> "Spec":
        """Copies an operator's spec with some fields changed, such as `dtypes` to claim less."""
        changes.setdefault("extended", None)  # Those kernels are the other operator's.
        changes.setdefault("backward", None)
        return dataclasses.replace(spec_of(operator), **changes)


def spec_of(operator: object, source: str = "") -> Spec:
    """Returns an operator's spec. One that lies at a loaded kernel's `source` comes first."""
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
    """Runs a user's Python file as a module. It runs again only when its content has changed."""
    return _run(path.resolve(), read_bytes(path))


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Calls one of a spec's functions, which may leave `precision` and `out` out of its parameters."""
    return function(**arguments_for(function, arguments))


def arguments_for(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    unwanted = {"precision", "out"} - parameter_names(function)
    return {name: value for name, value in arguments.items() if name not in unwanted}


@functools.lru_cache(maxsize=256)
def parameter_names(function: Callable[..., Any]) -> frozenset[str]:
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
    sys.path.append(str(path.parent))  # It can also import them as a script does.
    arguments, sys.argv = sys.argv, [str(path)]  # It may parse a command line of its own.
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
        sys.argv = arguments
        sys.path.remove(str(path.parent))
    return module
