"""Pruned convolutions. On a sparse kernel, a convolution is a linear layer on each patch (im2col)."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith._ops.conv.api import conv
from opsmith._ops.pruned.api import linear
from opsmith._pruning.layers import PrunedLayer
from opsmith._torch import compat
from opsmith.sparse._pruned import Pruned

#: The kinds of device on which Opsmith's convolution keeps up with PyTorch's.
FUSING_DEVICES = ("cuda",)
_CONVOLVE = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}


def padding_of(layer: Any) -> list[int]:
    """Returns the layer's padding in the order that `functional.pad` takes: the last axis first."""
    if layer.padding == "same":
        totals = [step * (size - 1) for step, size in zip(layer.dilation, layer.kernel_size, strict=True)]
        return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]
    amounts = [0] * len(layer.kernel_size) if layer.padding == "valid" else layer.padding
    return [amount for amount in amounts[::-1] for _ in range(2)]


def keeps_constants(layer: Any) -> bool:
    """Whether a constant input gives a constant output, at the borders too."""
    return not layer.transposed and (layer.padding_mode != "zeros" or not any(padding_of(layer)))


class _Convolution(PrunedLayer):
    if TYPE_CHECKING:
        kernel_size: tuple[int, ...]
        stride: tuple[int, ...]
        dilation: tuple[int, ...]
        padding: Any
        padding_mode: str
        groups: int


class PrunedConvolution(_Convolution):
    def forward(self, input: Tensor) -> Tensor:
        return self._product(input, "weight", self._vector("bias"))

    def _trains_as_matrix(self) -> bool:
        """Only a pointwise convolution does. Any other would have to keep its patches for backward."""
        is_pointwise = all(size == 1 for size in (*self.kernel_size, *self.stride))
        return is_pointwise and self.groups == 1 and not any(padding_of(self))

    def _takes(self, x: Tensor, without_copy: bool) -> bool:
        if not without_copy:
            return x.dim() - len(self.kernel_size) in (1, 2)
        is_batch = x.dim() == len(self.kernel_size) + 2
        return is_batch and self._trains_as_matrix() and x.movedim(1, -1).is_contiguous()

    def _patches(self, x: Tensor) -> Tensor:
        """Returns the input's patches (im2col), with shape [..., *positions, channels × taps]."""
        axes, padding = len(self.kernel_size), padding_of(self)
        if any(padding):
            x = functional.pad(x, padding, "constant" if self.padding_mode == "zeros" else self.padding_mode)
        x = x.movedim(-axes - 1, -1)
        if all(size == 1 for size in (*self.kernel_size, *self.stride)):
            return x
        first = x.dim() - axes - 1
        for axis, (size, stride, step) in enumerate(
            zip(self.kernel_size, self.stride, self.dilation, strict=True)
        ):
            x = x.unfold(first + axis, step * (size - 1) + 1, stride)[..., ::step]
        return x.flatten(-axes - 1)

    def _rows_and_whether_copied(self, x: Tensor) -> tuple[Tensor, bool]:
        return self._patches(x).contiguous(), not self._takes(x, True)

    def _sparse(self, x: Tensor, weight: Pruned, bias: Tensor | None) -> Tensor:
        axis = -len(self.kernel_size) - 1
        y: Tensor = linear(self._patches(x).contiguous(), weight, bias).movedim(-1, axis)
        # Code that follows may rely on the memory format, as `view` does.
        return y.contiguous() if x.is_contiguous() or axis == -2 else y

    def _dense(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            x, padding = functional.pad(x, padding_of(self), self.padding_mode), 0
        convolve = _CONVOLVE[len(self.kernel_size)]
        return convolve(x, weight, bias, self.stride, padding, self.dilation, self._groups())

    def _groups(self) -> int:
        return self._narrowing.groups if self._narrowing.has_narrow_outputs() else self.groups

    def _shifted(self, x: Tensor, weight: Tensor, bias: Tensor | None, shift: Tensor | None) -> Tensor:
        """Eager PyTorch would take a slow pass for each addend, which a model built narrow doesn't have."""
        if (
            torch.compiler.is_compiling()
            or compat.is_jit_tracing()
            or type(x) is not Tensor
            or x.device.type not in FUSING_DEVICES
            or (x.dim(), x.dtype, self.padding_mode) != (weight.dim(), weight.dtype, "zeros")
        ):
            return super()._shifted(x, weight, bias, shift)
        residual = None if shift is None else shift.expand(len(x), *shift.shape)
        window = self.stride, self.padding, self.dilation
        return conv(x, weight, bias, *window, self._groups(), residual=residual)

    def _shift_map(self, x: Tensor, shift: Tensor) -> Tensor:
        axes = len(self.kernel_size)
        ones = shift.new_ones(1, 1, *x.shape[-axes:])
        return _CONVOLVE[axes](ones, shift[:, None], None, self.stride, self.padding, self.dilation)[0]


class PrunedTransposedConvolution(_Convolution):
    """It always runs dense. With several groups it is never narrow, and its weight stays in its own order."""

    if TYPE_CHECKING:
        output_padding: tuple[int, ...]

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        axes = len(self.kernel_size)
        window = self.stride, self.padding, self._extra_padding(input, output_size)
        weight, shift = self._oriented(self._dense_weight("weight")), self._narrowing.active_shift()
        y = _TRANSPOSED[axes](input, weight, self._vector("bias"), *window, self.groups, self.dilation)
        if shift is None:
            return y
        ones = shift.new_ones(1, 1, *input.shape[-axes:])
        return y.add_(_TRANSPOSED[axes](ones, shift[None], None, *window, 1, self.dilation)[0])

    def _extra_padding(self, x: Tensor, output_size: list[int] | None) -> Sequence[int]:
        if output_size is None:
            return self.output_padding
        extra = []
        for axis in range(-len(self.kernel_size), 0):
            reach = self.dilation[axis] * (self.kernel_size[axis] - 1) + 1
            least = (x.shape[axis] - 1) * self.stride[axis] - 2 * self.padding[axis] + reach
            if not 0 <= output_size[axis] - least < self.stride[axis]:
                raise ValueError(
                    f"output_size is {list(output_size)}, which an input of shape {list(x.shape)} can't give"
                )
            extra.append(output_size[axis] - least)
        return extra

    def _trains_as_matrix(self) -> bool:
        return False
