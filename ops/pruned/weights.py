"""The two forms of a pruned weight: a dense tensor under a mask, and a snapshot of the kept values."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor

from opsmith._runtime.imports import when_imported
from opsmith._runtime.operators import Function
from opsmith._runtime.tracing import as_traced, varies
from opsmith._torch import compat
from opsmith._torch.sparse import index_tensors
from opsmith.sparse._masks import matrix_of
from opsmith.sparse._matrix import Matrix

Made = TypeVar("Made")

_quantize = Function("quantize_rows")


@contextmanager
def _persistent(device: torch.device) -> Iterator[None]:
    """Tensors that are made in here are real, and ready for later calls in any mode and on any stream."""
    with (
        compat.outside_dispatch_modes(),
        compat.outside_transforms(),
        compat.DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _entries_of(pattern: Matrix) -> tuple[Tensor, Tensor]:
    """Each entry's row and column."""
    indptr, indices = index_tensors(pattern._structure)
    return torch.repeat_interleave(indptr.diff(), output_size=pattern.nnz), indices


class Choices:
    """The route that each kind of call takes."""

    def __init__(self) -> None:
        self.by_call: dict[tuple[object, ...], tuple[Any, bool]] = {}  # and whether it was tuned
        self.went_dense = False  #: at the last choice


class DeviceMask:
    def __init__(self, bits: Tensor, device: torch.device) -> None:
        with _persistent(device):
            self.kept = (bits > 0).to(device)
            self.pattern = matrix_of(self.kept)
        self.choices = Choices()


class Mask:
    """Each element's width in bits, or 0 if it is pruned. It is prepared once for each device."""

    def __init__(self, bits: Tensor) -> None:
        self.bits = bits.flatten(1)
        self.shape = len(bits), self.bits.shape[1]
        self._by_device: dict[torch.device, DeviceMask] = {}

    def on(self, device: torch.device) -> DeviceMask:
        if device.type == "meta":
            device = torch.device("cpu")
        if device not in self._by_device:
            self.prepare(device)
        return self._by_device[device]

    def prepare(self, device: torch.device) -> None:
        self._by_device[device] = DeviceMask(self.bits, device)


class Live:
    """A mask over the caller's weight. It copies no value, so none can go stale."""

    def __init__(self, source: Any, mask: Mask) -> None:
        self.source, self.mask = source, mask

    @property
    def weight(self) -> Tensor:
        """The current weight, flattened to a matrix if it is a 1×1 convolution's."""
        weight = self.source
        if not isinstance(weight, Tensor):
            # PyTorch has no negative strides.
            is_reversed = isinstance(weight, numpy.ndarray) and min(weight.strides, default=0) < 0
            weight = torch.utils.dlpack.from_dlpack(weight.copy() if is_reversed else weight)
        elif weight.layout is not torch.strided:
            weight = weight.to_dense()
        elif torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            weight = as_traced(weight)
        if weight.dim() < 2 or (weight.shape[0], math.prod(weight.shape[1:])) != self.mask.shape:
            raise ValueError(
                f"pruned: mask has shape {list(self.mask.shape)}, but weight has shape {list(weight.shape)}"
            )
        matrix: Tensor = weight if weight.dim() == 2 else weight.flatten(1)
        return matrix

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def pattern(self) -> Matrix:
        return self.mask.on(self.device).pattern

    @property
    def choices(self) -> Choices:
        return self.mask.on(self.device).choices

    def as_sparse(self) -> Matrix:
        return self.pattern.with_values(self.weight[_entries_of(self.pattern)])

    def to_dense(self) -> Tensor:
        weight = self.weight
        return torch.where(self.mask.on(weight.device).kept.to(weight.device), weight, 0).contiguous()

    as_dense = to_dense

    def private_tensors(self) -> list[Tensor]:
        return [self.mask.on(self.device).kept]

    def frozen(self) -> "Frozen":
        if varies(self.weight):
            raise ValueError(
                "frozen: a trace would take this weight for a constant: call frozen() beforehand"
            )
        with _persistent(self.device):
            narrow = self.mask.bits[self.mask.bits > 0] == 8
            return Frozen(self.as_sparse(), narrow if narrow.any() else None)


class Frozen:
    """A snapshot of the kept values. They never change, so each route's format is made once."""

    def __init__(self, matrix: Matrix, narrow: Tensor | None) -> None:
        self.pattern, self.values = matrix, matrix.values
        self.narrow = narrow  #: on the host, for each entry, whether 8 bits are enough; None if none is
        self.dtype, self.device = self.values.dtype, self.values.device
        self.choices = Choices()
        self.held: dict[str, Any] = {}

    def as_sparse(self) -> Matrix:
        return self.pattern

    def to_dense(self) -> Tensor:
        return self._scattered(self.values)

    def as_dense(self) -> Tensor:
        return self._form("dense", self.to_dense)

    def as_int8(self) -> tuple[Tensor, Tensor]:
        """The 8-bit elements, and a scale for each row."""
        made: tuple[Tensor, Tensor] = self._form(
            "int8", lambda: _quantize(self._scattered(torch.where(self._narrow_on_device(), self.values, 0)))
        )
        return made

    def wide(self) -> Matrix:
        """The entries that need more than 8 bits."""

        def make() -> Matrix:
            wide = ~self._narrow_on_device()
            return matrix_of(self._scattered(wide)).with_values(self.values[wide])

        return self._form("wide", make)

    def to(self, device: Any, dtype: torch.dtype | None) -> "Frozen":
        with _persistent(self.device):
            moved = Frozen(self.pattern.to(device, dtype), self.narrow)
        return self if (moved.dtype, moved.device) == (self.dtype, self.device) else moved

    def private_tensors(self) -> list[Tensor]:
        forms = (each.values if isinstance(each, Matrix) else each for each in self.held.values())
        return [self.values, *compat.tree_leaves(list(forms))]

    def _narrow_on_device(self) -> Tensor:
        assert self.narrow is not None
        return self.narrow.to(self.device)

    def _scattered(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.pattern.shape).index_put_(_entries_of(self.pattern), values)

    def _form(self, name: str, make: Callable[[], Made]) -> Made:
        if name not in self.held:
            if self.values.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    f"the {name} form of a frozen weight can't be prepared during graph capture: "
                    "make the same call once before capturing"
                )
            with _persistent(self.device):
                made = make()
            self.held.setdefault(name, made)
        form: Made = self.held[name]
        return form


Form = Live | Frozen


def _keep_untraced() -> None:
    """These call the engine, or wait for the GPU."""
    for owner, method in ((Mask, "prepare"), (Live, "frozen"), (Frozen, "to")):
        setattr(owner, method, torch.compiler.disable(getattr(owner, method)))


when_imported(compat.DYNAMO, _keep_untraced)
