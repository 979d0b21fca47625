"""The forms in which kernels take a pruned weight. Each is made when first needed, and follows the weight."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from opsmith._native import core
from opsmith._torch.handover import is_plain
from opsmith.sparse._masks import matrix_of
from opsmith.sparse._matrix import Matrix

_quantize = core.find_operator("quantize_rows")


@contextmanager
def _lasting() -> Iterator[None]:
    """What is made in here suits later calls in any of autograd's modes."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _edition_of(weight: Tensor) -> object:
    return weight.data_ptr(), weight.dtype, weight.is_inference() or weight._version


class Selection:
    """Some of a weight's elements, as a pattern."""

    def __init__(self, mask: Tensor) -> None:
        with _lasting():
            positions = mask.flatten().nonzero().flatten()
            self.template = matrix_of(mask)
            self.template._structure.make_torch_indices()  # inside a trace, making them would break the graph
            self._positions = positions.int() if mask.numel() < 2**31 else positions

    def values_in(self, weight: Tensor) -> Tensor:
        return weight.flatten().index_select(0, self._positions)


class Forms:
    """Of a weight whose dimensions after the first count as one, so that a 1×1 convolution's will do."""

    def __init__(self, weight: Tensor, bits: Tensor) -> None:
        self.weight, self.bits = weight, bits.flatten(1)
        self.shape, self.device = self.bits.shape, weight.device
        with _lasting():
            self._mask = (self.bits > 0).to(weight.device)
        self.kept = Selection(self._mask)
        self.has_narrow = bool((bits == 8).any())
        self._held: dict[str, tuple[Tensor, ...]] = {}
        self._editions: dict[str, object] = {}

    @functools.cached_property
    def wide(self) -> Selection:
        """The kept elements that need more than 8 bits."""
        return Selection((self.bits > 8).to(self.weight.device))

    def with_weight(self, weight: Tensor) -> "Forms":
        """The same pattern, for another weight on this device."""
        twin = copy.copy(self)
        twin.weight, twin._held, twin._editions = weight, {}, {}
        return twin

    def masked(self) -> Tensor:
        return torch.where(self._mask, self.weight.flatten(1), 0).contiguous()

    def as_dense(self) -> Tensor:
        return self._current("dense", lambda: (self.masked(),))[0]

    def as_sparse(self, selection: Selection) -> Matrix:
        name = "kept" if selection is self.kept else "wide"
        return selection.template.with_values(
            *self._current(name, lambda: (selection.values_in(self.weight),))
        )

    def as_int8(self) -> tuple[Tensor, ...]:
        """The 8-bit elements, and a scale for each row."""

        def make() -> tuple[Tensor, ...]:
            narrow = (self.bits == 8).to(self.weight.device)
            return tuple(_quantize(torch.where(narrow, self.weight.flatten(1), 0)))

        return self._current("int8", make)

    def held(self, name: str) -> Tensor | None:
        """The "dense" form or the "kept" values, if they are up to date and need no gradient."""
        weight, edition = self.weight, self._editions.get(name)
        if edition is None or (weight.requires_grad and torch.is_grad_enabled()):
            return None
        return self._held[name][0] if edition == _edition_of(weight) else None

    def _current(self, name: str, make: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        weight = self.weight
        if weight.requires_grad and torch.is_grad_enabled():
            self._editions.clear()  # a step follows, and a fused optimiser's leaves no trace in the version
            return make()
        if not is_plain(weight) or core.is_traced():  # a trace's tensors mustn't outlive it
            return make()
        edition = _edition_of(weight)
        if self._editions.get(name) != edition:
            if weight.is_cuda and torch.cuda.is_current_stream_capturing():
                return make()  # which has no values until the graph is replayed
            with _lasting(), torch.autocast(weight.device.type, enabled=False):
                fresh, held = make(), self._held.get(name)
                if held and held[0].dtype == fresh[0].dtype:  # in place, since a graph may be reading them
                    fresh = tuple(old.copy_(new) for old, new in zip(held, fresh, strict=True))
            self._held[name], self._editions[name] = fresh, edition
        return self._held[name]
