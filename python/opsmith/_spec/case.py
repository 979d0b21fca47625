"""A Case describes one call's arguments. PyTorch is imported only to make them."""

import copy
import math
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from opsmith._runtime.frameworks import dtype_name
from opsmith._spec.operand import Operand, allocate, draw, is_inexact, torch_dtype
from opsmith.sparse._described import Described, as_shape_text, described

if TYPE_CHECKING:
    import torch

Arguments = dict[str, Any]


def tensor(*shape: int, dtype: object = None) -> Operand:
    """A contiguous tensor. Without a `dtype`, it takes the one that is being checked or timed."""
    for size in shape:
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"shape is {shape!r}, but each size must be an integer of at least 0")
    return Operand(shape, None if dtype is None else torch_dtype(dtype))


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
    """Returns a sparse matrix with the pattern of a file, or of "generated:nodes=N:edges=E:max_degree=D"."""
    return _Sparse(described(os.fspath(source)))


class Case:
    """One call, by parameter name: tensors as `tensor` describes them, and plain options as they are."""

    def __init__(self, **given: Any) -> None:
        self.given: Mapping[str, Any] = {name: value for name, value in given.items() if value is not None}
        self.dtypes: tuple[torch.dtype, ...] = ()  #: empty for all of the spec's
        self.device: str | None = None
        for name, value in self.given.items():
            if (loaded := sys.modules.get("torch")) and isinstance(value, loaded.Tensor):
                raise TypeError(
                    f"{name} is a PyTorch tensor, but a Case describes one: tensor(*shape).filled(values)"
                )
            if isinstance(value, SameAs) and not isinstance(given.get(value.argument), Operand):
                raise ValueError(f"{name} is the same as {value.argument}, which isn't a tensor of this case")

    def only(self, *dtypes: object, device: str | None = None) -> "Case":
        """Returns the same case, for just these dtypes, or just on "cpu" or "cuda"."""
        if device not in (None, "cpu", "cuda"):
            raise ValueError(f"device is {device!r}, but must be 'cpu' or 'cuda'")
        narrowed = copy.copy(self)
        narrowed.dtypes = tuple(map(torch_dtype, dtypes)) or self.dtypes
        narrowed.device = device or self.device
        return narrowed

    def replace(self, **changes: Any) -> "Case":
        """Returns the same case with other arguments. None removes one."""
        return Case(**{**self.given, **changes}).only(*self.dtypes, device=self.device)

    def applies(self, dtype: object, device: object) -> bool:
        right_dtype = not self.dtypes or torch_dtype(dtype) in self.dtypes
        return right_dtype and str(device).startswith(self.device or "")

    def arguments(self, dtype: object, device: object = "cpu", seed: int = 0) -> Arguments:
        """Makes the keyword arguments. Tensors are new, with normal values unless they are `filled`."""
        return self._bind(self._tensors(dtype, device, seed))

    def __str__(self) -> str:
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

    @staticmethod
    def _holding(arguments: Mapping[str, Any]) -> "Case":
        """Makes a case of arguments that exist already."""
        case = Case()
        case.given = arguments
        return case

    def _tensors(
        self, dtype: object, device: object, seed: int, *, small_integers: bool = False
    ) -> Arguments:
        tensors = {}
        for index, (name, varied) in enumerate(self._operands().items()):
            operand = varied._as_given()
            made = tensors[name] = allocate(operand, dtype, device)
            if small_integers and not is_inexact(made):
                low, high = -8 * made.dtype.is_signed, 1 if dtype_name(made.dtype) == "bool" else 8
                draw(operand, made, seed * 64 + index, "small_integers", low=low, high=high)
            else:
                draw(operand, made, seed * 64 + index, "normal", deviation=1 if is_inexact(made) else 20)
        return tensors

    def _elements(self) -> int:
        return sum(math.prod(operand.shape) for operand in self._operands().values())

    def _bind(self, tensors: Mapping[str, Any]) -> Arguments:
        def argument(name: str, value: object) -> object:
            if isinstance(value, Built):
                return value.make(**{key: tensors[f"{name}.{key}"] for key in value.parts})
            if isinstance(value, SameAs):
                return tensors[value.argument]
            return tensors[name] if isinstance(value, Operand) else value

        return {name: argument(name, value) for name, value in self.given.items()}


def expect_precision(precision: object) -> None:
    if precision not in (None, "highest", "tf32", "fp16"):
        raise ValueError(f"precision is {precision!r}, but must be 'highest', 'tf32' or 'fp16'")


def _option_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value))
    return str(value).strip("()") if isinstance(value, complex) else dtype_name(value)
