"""A tensor described by its shape and layout, before it has a dtype, a device or values."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.random import Distribution, fill, generate

if TYPE_CHECKING:
    import torch


def torch_dtype(dtype: object) -> "torch.dtype":
    import torch

    found = getattr(torch, dtype_name(dtype), None)
    if not isinstance(found, torch.dtype):
        raise ValueError(f"dtype is {dtype!r}, but must be one such as float32, bfloat16 or int8")
    return found


@dataclass(frozen=True)
class Operand:
    """Made by `tensor`. Each method gives a copy that has the same shape and differs in one respect."""

    shape: tuple[int, ...]
    #: A workload file gives a name, since it is read without PyTorch.
    dtype: "torch.dtype | str | None" = None
    _order: str = ""
    _step: int = 0
    _multiple: int = 1
    _offset: int = 0
    _broadcast: tuple[int, ...] = ()
    _strides: tuple[int, ...] | None = None
    _values: tuple[Distribution, tuple[tuple[str, float], ...]] | None = None

    def transposed(self) -> "Operand":
        """The last two dimensions are swapped in memory."""
        return replace(self, _order="transposed")

    def channels_last(self) -> "Operand":
        """Dimension 1 is innermost in memory."""
        return replace(self, _order="channels_last")

    def sliced(self, step: int = 1) -> "Operand":
        """It takes every `step`th element of longer rows, so that rows neither touch nor line up."""
        return replace(self, _step=_at_least(1, "step", step))

    def padded(self, multiple: int = 16) -> "Operand":
        """Rows start a multiple of this many elements apart: aligned, whatever their length."""
        return replace(self, _multiple=_at_least(1, "multiple", multiple))

    def offset(self, elements: int = 1) -> "Operand":
        """It starts this far into its storage."""
        return replace(self, _offset=_at_least(0, "offset", elements))

    def broadcast(self, *dims: int) -> "Operand":
        """These dimensions, or else the first, have stride 0."""
        rank = len(self.shape)
        for dim in dims or (0,):
            if not -rank <= dim < rank:
                raise ValueError(f"can't broadcast dimension {dim} of shape {list(self.shape)}")
        return replace(self, _broadcast=tuple(sorted({dim % rank for dim in dims or (0,)})))

    def strided(self, *strides: int) -> "Operand":
        """It has exactly these strides, in elements."""
        if len(strides) != len(self.shape):
            raise ValueError(
                f"strides are {list(strides)}, but shape {list(self.shape)} needs {len(self.shape)} of them"
            )
        return replace(self, _strides=strides or None)

    def filled(self, distribution: Distribution, **parameters: float) -> "Operand":
        """Its values always come from this distribution of `opsmith.fill`, as indices or variances must."""
        generate([0], "float32", distribution, seed=0, device="cpu", **parameters)  # refuses bad parameters
        return replace(self, _values=(distribution, tuple(parameters.items())))

    def __str__(self) -> str:
        parts = [
            "x".join(map(str, self.shape)) or "scalar",
            dtype_name(self.dtype) if self.dtype else "",
            self._order,
            f"sliced={self._step}" if self._step else "",
            f"padded={self._multiple}" if self._multiple > 1 else "",
            f"offset={self._offset}" if self._offset else "",
            "broadcast=" + "x".join(map(str, self._broadcast)) if self._broadcast else "",
            "strided=" + "x".join(map(str, self._strides)) if self._strides else "",
        ]
        if self._values:
            parts += [self._values[0], *(f"{name}={value}" for name, value in self._values[1])]
        return ":".join(filter(None, parts))


def strides_of(operand: Operand) -> tuple[int, ...]:
    if operand._strides:
        return operand._strides
    rank = len(operand.shape)
    inner_first = list(reversed(range(rank)))
    if operand._order == "transposed" and rank > 1:
        inner_first[:2] = rank - 2, rank - 1
    elif operand._order == "channels_last" and rank > 2:
        inner_first = [1, *range(rank - 1, 1, -1), 0]
    strides = [0] * rank
    stride = max(operand._step, 1)
    for place, dim in enumerate(dim for dim in inner_first if dim not in operand._broadcast):
        strides[dim] = stride
        stride *= max(operand.shape[dim], 1)
        if place == 0:
            stride += 3 if operand._step else 0
            stride = math.ceil(stride / operand._multiple) * operand._multiple
    return tuple(strides)


def span_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Counts the elements of storage from the first element to the last."""
    if min(strides, default=0) < 0:
        raise ValueError(f"strides are {list(strides)}, but PyTorch can't make negative ones")
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def allocate(operand: Operand, dtype: object, device: object) -> "torch.Tensor":
    import torch

    strides = strides_of(operand)
    length = operand._offset + span_of(operand.shape, strides)
    storage = torch.empty(length, dtype=torch_dtype(operand.dtype or dtype), device=str(device))
    return storage.as_strided(operand.shape, strides, operand._offset)


def is_inexact(tensor: "torch.Tensor") -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def distinct_elements(tensor: "torch.Tensor") -> "torch.Tensor":
    """Returns the tensor without its repeats along dimensions of stride 0, so that it can be written."""
    shape = [size if step else min(size, 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(shape, tensor.stride())


def draw(
    operand: Operand, tensor: "torch.Tensor", seed: int, distribution: Distribution, **parameters: float
) -> None:
    """Fills `tensor` from the operand's own distribution if it has one, else from the given one."""
    if operand._values:
        distribution, parameters = operand._values[0], dict(operand._values[1])
    if operand._strides:  # Its elements may overlap, so all the memory between its ends is filled.
        tensor = tensor.as_strided((span_of(operand.shape, operand._strides),), (1,))
    fill(distinct_elements(tensor), distribution, seed=seed % 2**64, **parameters)


def _at_least(least: int, name: str, value: int) -> int:
    if not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is {value!r}, but must be an integer of at least {least}")
    return value
