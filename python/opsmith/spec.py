"""What an operator means, and the cases to try it on. A spec file defines `spec`:

spec = Spec(
    reference=lambda x, y: torch.relu(x + y),
    cases=[Case(x=tensor(n), y=tensor(n).offset(1)) for n in (0, 1, 255, 257, 100_000)],
    dtypes=[torch.float32],
)

A file for several operators names each Spec after its operator instead.
"""

import copy
import dataclasses
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from opsmith._runtime.frameworks import dtype_name
from opsmith._spec import operand as _operand
from opsmith._spec.operand import Operand
from opsmith.sparse._described import Described, as_shape_text, described

__all__ = ["Built", "Case", "ErrorScale", "Operand", "SameAs", "Spec", "Variant", "sparse", "tensor"]


def tensor(*shape: int, dtype: object = None) -> Operand:
    """A contiguous tensor. Without a `dtype`, it takes the one that is being checked or timed."""
    for size in shape:
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"shape is {shape!r}, but each size must be an integer of at least 0")
    return Operand(shape, None if dtype is None else _operand.torch_dtype(dtype))


@dataclass(frozen=True)
class SameAs:
    """The very tensor that another argument is, as in `Case(c=tensor(4, 4), out=SameAs("c"))`."""

    argument: str

    def __str__(self) -> str:
        return self.argument


class Built:
    """An argument that is made from tensors, as a sparse matrix is from its values: `make(**parts)`.

    It must view them, since the checker puts new values in them. For the reference it is made again.
    """

    def __init__(self, make: Callable[..., object], /, **parts: Operand) -> None:
        self.make = make
        self.parts = parts

    def __str__(self) -> str:
        parts = " ".join(f"{name}={part}" for name, part in self.parts.items())
        return f"{getattr(self.make, '__name__', 'built')}({parts})"


class _Sparse(Built):
    """A sparse matrix with a given pattern, whose values are drawn as any tensor's are."""

    def __init__(self, source: Described, values: Operand | None = None) -> None:
        super().__init__(source.with_values, values=values or tensor(source.nnz))
        self.shape, self.nnz, self._text = source.shape, source.nnz, source.text

    def __str__(self) -> str:
        return as_shape_text(self._text)


def sparse(source: str | os.PathLike[str]) -> _Sparse:
    """A sparse matrix with the pattern of a file, or of "generated:nodes=N:edges=E:max_degree=D"."""
    return _Sparse(described(os.fspath(source)))


class Case:
    """One call, by parameter name: tensors as `tensor` describes them, and plain options as they are."""

    def __init__(self, **given: Any) -> None:
        self.given: Mapping[str, Any] = {name: value for name, value in given.items() if value is not None}
        self.dtypes: tuple[torch.dtype, ...] = ()  #: empty for all of the spec's
        self.device: str | None = None
        for name, value in self.given.items():
            if isinstance(value, torch.Tensor):
                raise TypeError(f"{name} is a PyTorch tensor, but a Case describes one: tensor(*shape)")
            if isinstance(value, SameAs) and not isinstance(given.get(value.argument), Operand):
                raise ValueError(f"{name} is the same as {value.argument}, which isn't a tensor of this case")

    def only(self, *dtypes: object, device: str | None = None) -> "Case":
        """The same case, for just these dtypes, or just on "cpu" or "cuda"."""
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f"device is {device!r}, but must be 'cpu' or 'cuda'")
        narrowed = copy.copy(self)
        narrowed.dtypes = tuple(map(_operand.torch_dtype, dtypes)) or self.dtypes
        narrowed.device = device or self.device
        return narrowed

    def replace(self, **changes: Any) -> "Case":
        """The same case with other arguments. None removes one."""
        return Case(**{**self.given, **changes}).only(*self.dtypes, device=self.device)

    def applies(self, dtype: object, device: object) -> bool:
        right_dtype = not self.dtypes or _operand.torch_dtype(dtype) in self.dtypes
        return right_dtype and str(device).startswith(self.device or "")

    def arguments(self, dtype: object, device: object = "cpu", seed: int = 0) -> dict[str, Any]:
        """The keyword arguments. Tensors are new, with normal values unless they are `filled`."""
        tensors = {}
        for index, (name, operand) in enumerate(self._operands().items()):
            made = tensors[name] = _operand.allocate(operand, _operand.torch_dtype(dtype), device)
            whole = not (made.is_floating_point() or made.is_complex())
            _operand.draw(operand, made, seed * 64 + index, "normal", deviation=20 if whole else 1)
        return self._bind(tensors)

    def __str__(self) -> str:
        """As `--shape` takes it."""
        return ",".join(f"{name}={_option_text(value)}" for name, value in self.given.items())

    def __repr__(self) -> str:
        return f"Case({self})"

    def _operands(self) -> dict[str, Operand]:
        found = {}
        for name, value in self.given.items():
            if isinstance(value, Operand):
                found[name] = value
            elif isinstance(value, Built):
                found |= {f"{name}.{key}": part for key, part in value.parts.items()}
        return found

    def _unfilled(self, dtype: torch.dtype, device: object) -> dict[str, Any]:
        """Arguments that are good only for planning."""
        return self._bind({name: _operand.allocate(x, dtype, device) for name, x in self._operands().items()})

    def _elements(self) -> int:
        return sum(math.prod(operand.shape) for operand in self._operands().values())

    def _bind(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        def argument(name: str, value: object) -> object:
            if isinstance(value, Built):
                return value.make(**{key: tensors[f"{name}.{key}"] for key in value.parts})
            if isinstance(value, SameAs):
                return tensors[value.argument]
            return tensors[name] if isinstance(value, Operand) else value

        return {name: argument(name, value) for name, value in self.given.items()}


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
    """A kernel for `opsmith tune --extended` to compile and race."""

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
    #: Rivals for `bench`, called as the reference is. One named "torch" is timed in the reference's place.
    peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: What `bench` times by default.
    benchmarks: Sequence[Case] = ()
    #: Called as the reference is, on tensors whose values mean nothing: the variants worth trying on them.
    extended: Callable[..., Iterable[Variant]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.reference):
            raise TypeError(f"reference is {self.reference!r}, but must be a function")
        if self.backward is not None and not callable(self.backward):
            raise TypeError(f"backward is {self.backward!r}, but must be a function")
        if isinstance(self.dtypes, str | torch.dtype):
            raise TypeError(f"dtypes is {self.dtypes!r}, but must be a list")
        object.__setattr__(self, "dtypes", tuple(map(_operand.torch_dtype, self.dtypes)))
        for name in ("cases", "benchmarks"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
            for case in getattr(self, name):
                if not isinstance(case, Case):
                    raise TypeError(f"{name} holds {case!r}, but must hold only Case objects")

    @staticmethod
    def like(operator: object, **changes: Any) -> "Spec":
        """Another operator's spec with some fields changed, such as `dtypes` and `accepts` to claim less."""
        from opsmith._spec.discovery import spec_of

        changes.setdefault("extended", None)  # those kernels are the other operator's
        changes.setdefault("backward", None)
        return dataclasses.replace(spec_of(operator), **changes)


def _option_text(value: object) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, list | tuple):
        return "x".join(map(str, value))
    return str(value).strip("()") if isinstance(value, complex) else str(value)
