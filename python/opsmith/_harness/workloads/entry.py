"""One call of a workload, and how to make its arguments."""

import fnmatch
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opsmith._runtime.random import fill
from opsmith.sparse._described import described, exists
from opsmith.sparse._matrix import Matrix

if TYPE_CHECKING:
    import torch

Dims = tuple[int, ...]
Option = bool | int | float | complex | str | Dims


def dense_strides(shape: Dims, layout: str | None = None) -> Dims:
    """The strides without gaps of a row-major, "transposed" or "channels_last" tensor."""
    order = list(range(len(shape)))
    if layout == "transposed":
        order[-2:] = reversed(order[-2:])
    elif layout == "channels_last":
        order.append(order.pop(1))
    strides = {axis: math.prod(max(shape[i], 1) for i in order[at + 1 :]) for at, axis in enumerate(order)}
    return tuple(strides[axis] for axis in range(len(shape)))


#: The layouts that have a name, each with the least rank that it needs.
LAYOUTS = {"transposed": 2, "channels_last": 3}


@dataclass(frozen=True)
class Operand:
    shape: Dims
    dtype: str
    strides: Dims  #: in elements
    offset: int = 0  #: elements from an aligned address, which sets the alignment

    @property
    def layout(self) -> str | None:
        """None for row-major, a name in LAYOUTS, or "strided"."""
        names = (None, *(name for name, rank in LAYOUTS.items() if len(self.shape) >= rank))
        return next((name for name in names if dense_strides(self.shape, name) == self.strides), "strided")

    def __str__(self) -> str:
        marks = {None: "", "transposed": "T", "channels_last": "CL"}
        mark = marks.get(self.layout, f":{','.join(map(str, self.strides))}")
        return f"{'x'.join(map(str, self.shape)) or '[]'}{mark}{f'+{self.offset}' if self.offset else ''}"

    def make(self, device: str, seed: int) -> "torch.Tensor":
        """Standard normal values, or small integers."""
        import torch

        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        if min(self.strides, default=0) < 0:
            raise ValueError(f"strides are {list(self.strides)}, but PyTorch can't make negative ones")
        span = 1 + sum(reach) if all(self.shape) else 0
        dtype = getattr(torch, self.dtype)
        flat = torch.empty(self.offset + span, dtype=dtype, device=device)
        if dtype.is_floating_point or dtype.is_complex:
            fill(flat, seed=seed)
        else:
            low, high = (0, 1) if dtype == torch.bool else (-8 if dtype.is_signed else 0, 8)
            fill(flat, "small_integers", seed=seed, low=low, high=high)
        return flat[self.offset :].as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class SparseOperand:
    matrix: str  #: a file, or a generated graph
    dtype: str
    folder: Path | None = field(default=None, compare=False)  #: where a relative path starts

    def __str__(self) -> str:
        return self.matrix

    def make(self, device: str, seed: int) -> Matrix:
        """The pattern, with standard normal values."""
        source = described(self.matrix, self.folder)
        return source.with_values(Operand((source.nnz,), self.dtype, (1,)).make(device, seed))


@dataclass(frozen=True)
class Entry:
    operator: str
    #: By parameter. A string names another parameter whose very tensor this is, as in `out=residual`.
    tensors: Mapping[str, Operand | SparseOperand | str]
    options: Mapping[str, Option] = field(default_factory=dict)
    deterministic: bool = False
    name: str | None = None

    @property
    def dtype(self) -> str | None:
        """Of its first tensor."""
        return next((each.dtype for each in self.tensors.values() if not isinstance(each, str)), None)

    @property
    def missing_files(self) -> list[str]:
        matrices = (each for each in self.tensors.values() if isinstance(each, SparseOperand))
        return [each.matrix for each in matrices if not exists(each.matrix, each.folder)]

    def __str__(self) -> str:
        if self.name:
            return self.name
        words = [f"{name}={tensor}" for name, tensor in self.tensors.items()]
        words += [
            f"{name}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in self.options.items()
        ]
        return " ".join(
            filter(None, [self.operator, *words, self.dtype, "deterministic" * self.deterministic])
        )

    def arguments(self, device: str, seed: int = 0) -> dict[str, Any]:
        """The operator's keyword arguments, with PyTorch tensors."""
        made = {
            name: tensor.make(device, (seed * len(self.tensors) + index) % 2**64)
            for index, (name, tensor) in enumerate(self.tensors.items())
            if not isinstance(tensor, str)
        }
        same = {name: made[other] for name, other in self.tensors.items() if isinstance(other, str)}
        return {**made, **same, **self.options}


Workloads = dict[str, list[Entry]]


def select(workloads: Workloads, patterns: Sequence[str]) -> Workloads:
    """The groups that match: "matmul.large", "matmul" for all of "matmul.*", or a glob. By default, all."""

    def matches(group: str, pattern: str) -> bool:
        return group == pattern or group.startswith(f"{pattern}.") or fnmatch.fnmatchcase(group, pattern)

    for pattern in patterns:
        if not any(matches(group, pattern) for group in workloads):
            raise ValueError(f"no group matches {pattern!r}: the groups are {', '.join(workloads)}")
    return {
        group: entries
        for group, entries in workloads.items()
        if not patterns or any(matches(group, pattern) for pattern in patterns)
    }
