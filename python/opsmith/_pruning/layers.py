"""The layers that skip their pruned weights. Each stays an instance of its own class, with its hooks."""

import math
from collections.abc import Callable, Mapping
from typing import Self

from torch import Tensor
from torch.nn import functional

from opsmith._ops.pruned.api import linear
from opsmith._pruning.attributes import full_widths
from opsmith._pruning.converted import Converted
from opsmith._pruning.masking import masks_of
from opsmith._pruning.snapshots import MOST_KEPT
from opsmith._runtime.imports import when_imported
from opsmith._torch import compat
from opsmith.sparse._attribute import Attribute
from opsmith.sparse._pruned import Pruned, pruned


class PrunedLayer(Converted):
    _fields = ("_patterns", "_weights", "_transposed")
    _weights: tuple[str, ...]  #: the names of the weights that the layer multiplies by
    _transposed: bool
    #: For each trainable weight that may run on a sparse kernel, the mask of its selection.
    _patterns: Mapping[str, Pruned] = {}

    def attribute_of(self, name: str) -> Attribute | None:
        if name in self._snapshots:
            return self._snapshots[name].attribute
        return masks_of(self)[name].attribute if name in masks_of(self) else None

    @property
    def attribute(self) -> Attribute:
        name = self._weights[0]
        return self.attribute_of(name) or Attribute(full_widths(getattr(self, name).shape))

    @property
    def pruned(self) -> Pruned:
        """The whole weight, as a matrix with a row for each output."""
        name = self._weights[0]
        snapshot = self._snapshots.get(name)
        if self._narrowing.selection.is_whole:
            if snapshot is not None and isinstance(snapshot.store, Pruned):
                return snapshot.store
            if name in self._patterns:
                return self._patterns[name].with_weight(self._unmasked(name))
        weight = self._unmasked(name) if snapshot is None else self._oriented(snapshot.unpacked(exact=True))
        made = pruned(weight.detach().flatten(1), Attribute(self._oriented(self.attribute.bits).flatten(1)))
        return made.with_weight(weight) if snapshot is None else made.frozen().to(dtype=snapshot.like.dtype)

    def _oriented(self, weight: Tensor) -> Tensor:
        return weight.transpose(0, 1) if self._transposed else weight

    def _unmasked(self, name: str) -> Tensor:
        """Sparse kernels apply the mask themselves, which spares the pass that reading the weight makes."""
        weight = self._parameters.get(name)
        return self._oriented(getattr(self, name) if weight is None else weight)

    def prepare(self, name: str) -> None:
        """Builds a trainable weight's sparse pattern, if enough is pruned for a sparse kernel to gain."""
        weight, attribute = self._parameters[name], self.attribute_of(name)
        if weight is None or attribute is None or not self._trains_as_matrix():
            return
        kept = self._narrowing.selection.of(self._oriented(attribute.mask)).flatten(1)
        if kept.count_nonzero() <= MOST_KEPT * kept.numel():
            vars(self)["_patterns"] = {**self._patterns, name: pruned(_blank(weight, kept.shape), kept)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for name, pattern in self._patterns.items():
            # Reading `nnz` prepares the mask on its new device, which a trace or a capture couldn't do.
            if (weight := self._parameters.get(name)) is not None and not weight.is_meta:
                moved = pattern.with_weight(_blank(weight, pattern.shape))
                vars(self)["_patterns"], _ = {**self._patterns, name: moved}, moved.nnz
        return self

    def _product(self, x: Tensor, name: str, bias: Tensor | None) -> Tensor:
        """Multiplies by the named weight. `bias` is already narrowed to this call's outputs."""
        narrowing, shift = self._narrowing, self._narrowing.active_shift()
        sees = None if narrowing.inputs is None else narrowing.inputs.call.sees
        is_shifted = shift is not None
        if shift is not None and shift.dim() == 1 and sees is None:
            bias, shift = shift if bias is None else bias + shift, None
        if shift is not None:
            shift = self._shift_map(x, shift) if sees is None else sees * shift
        matrix = self._sparse_weight(x, name) if narrowing.is_covered() else None
        if matrix is not None:
            y = self._sparse(x, matrix, bias)
            return y if shift is None else y.add_(shift)
        if is_shifted:
            return self._shifted(x, self._dense_weight(name), bias, shift)
        return self._dense(x, self._dense_weight(name), bias)

    def _sparse_weight(self, x: Tensor, name: str) -> Pruned | None:
        if (snapshot := self._snapshots.get(name)) is not None:
            if not snapshot.is_settled:
                snapshot.settle(lambda: self._rows_and_whether_copied(x))
            store = snapshot.store
            return store if isinstance(store, Pruned) and self._takes(x, snapshot.is_rounded) else None
        # A parametrisation that is added later, such as an adapter, takes the parameter and may fill it in.
        if name in self._patterns and name in self._parameters and self._takes(x, True):
            return self._patterns[name].with_weight(self._narrowing.selection.of(self._unmasked(name)))
        return None

    def _dense_weight(self, name: str) -> Tensor:
        """Returns the weight with its outputs first, and with only the channels that this call uses."""
        if (snapshot := self._snapshots.get(name)) is not None:
            if self._narrowing.is_covered():
                return snapshot.core()
            snapshot.fetch_reserve()
        return self._narrowing.active_selection().of(self._oriented(self._whole(name)))

    # The methods below are those of a linear layer. Weights have their outputs first.

    def _trains_as_matrix(self) -> bool:
        return True

    def _takes(self, x: Tensor, _without_copy: bool) -> bool:
        """Whether `linear` can run on `x`. With the flag, it must do so without copying `x`."""
        return not x.is_nested

    def _rows_and_whether_copied(self, x: Tensor) -> tuple[Tensor, bool]:
        return x, False

    def _sparse(self, x: Tensor, weight: Pruned, bias: Tensor | None) -> Tensor:
        return linear(x, weight, bias)

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(x, weight, bias)

    def _shifted(self, x: Tensor, weight: Tensor, bias: Tensor | None, shift: Tensor | None) -> Tensor:
        """The dense product with what the removed inputs add, which is in `bias` if it is a vector."""
        y = self._dense(x, weight, bias)
        return y if shift is None else y.add_(shift)

    def _shift_map(self, _x: Tensor, shift: Tensor) -> Tensor:
        return shift

    def extra_repr(self) -> str:
        counts = self.attribute.counts
        notes = [super().extra_repr(), f"kept={1 - counts.get(0, 0) / sum(counts.values()):.1%}"]
        return ", ".join(filter(None, [*notes, "frozen=True" * bool(self._snapshots)]))


class PrunedLinear(PrunedLayer):
    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, "weight", self._vector("bias"))


class PrunedConv1D(PrunedLayer):
    """Transformers' linear layer, whose argument has another name."""

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x, "weight", self._vector("bias"))


def _blank(weight: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Stands for the weight in a pattern, and takes no memory."""
    return weight.detach().new_zeros(()).expand(shape[0], math.prod(shape[1:]))


def _register_fusion() -> None:
    from opsmith._pruning import fusion

    fusion.register()


when_imported(compat.INDUCTOR_PASSES, _register_fusion)
