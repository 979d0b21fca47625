"""What convolution and its gradients mean in PyTorch, and the cases that they are checked and timed on."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opsmith.spec import Case, ErrorScale, Operand, SameAs, Spec, tensor

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
STEEPEST = 1.13  # no activation's slope is greater

Shape = Sequence[int]


# References


def per_axis(value: int | Shape, axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **window: Any) -> Tensor:
    if x.dtype == torch.int8:  # PyTorch has no int8 convolution, and float64 is exact at these sizes
        return (
            convolve(x.double(), weight.double(), None if bias is None else bias.double(), **window)
            .round()
            .long()
            .int()
        )
    with warnings.catch_warnings(action="ignore"):  # that uneven "same" padding costs a copy
        result: Tensor = getattr(functional, f"conv{weight.dim() - 2}d")(x, weight, bias, **window)
    return result


def fused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    **window: Any,
) -> Tensor:
    result = ACTIVATIONS[activation](convolve(x, weight, bias, **window))
    return result if residual is None else result + residual


def backward(
    x: Tensor,
    weight: Tensor,
    grad_output: Tensor,
    which: int,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """The gradient of `x` (which=0) or of `weight` (which=1)."""
    axes = weight.dim() - 2
    if x.dim() == axes + 1:
        result = backward(x[None], weight, grad_output[None], which, stride, padding, dilation, groups)
        return result if which else result[0]
    dilation, sizes = per_axis(dilation, axes), x.shape
    if padding == "same":
        reach = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        padding = [total // 2 for total in reach]
        x = functional.pad(x, [side for total in reversed(reach) for side in (0, total % 2)])
    padding = per_axis(0 if padding == "valid" else padding, axes)
    wanted = [which == 0, which == 1, False]
    gradient: Tensor = torch.ops.aten.convolution_backward(
        grad_output,
        x,
        weight,
        None,
        per_axis(stride, axes),
        padding,
        dilation,
        False,
        [0] * axes,
        groups,
        wanted,
    )[which]
    return gradient if which or x.shape == sizes else gradient[tuple(map(slice, sizes))]


def unread(shape: Shape, like: Tensor) -> Tensor:
    """A tensor of which PyTorch needs only the shape, in the format of `like` so that it isn't copied."""
    if like.dim() == len(shape) > 3 and like.stride(1) == 1 < like.shape[1]:
        return like.new_empty([shape[0], *shape[2:], shape[1]]).movedim(-1, 1)
    return like.new_empty(shape)


def input_gradient(input_shape: Shape, weight: Tensor, grad_output: Tensor, **window: Any) -> Tensor:
    return backward(unread(input_shape, grad_output), weight, grad_output, 0, **window)


def weight_gradient(x: Tensor, weight_shape: Shape, grad_output: Tensor, **window: Any) -> Tensor:
    return backward(x, unread(weight_shape, x), grad_output, 1, **window)


# Error scales


def layer_scale(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    **window: Any,
) -> ErrorScale:
    summed, terms = convolve(x.double().abs(), weight.double().abs(), **window), math.prod(weight.shape[1:])
    if bias is None and activation is None and residual is None:
        return ErrorScale(summed, terms)
    value, stages = convolve(x.double(), weight.double(), **window), torch.zeros_like(summed)
    if bias is not None:
        bias = bias.reshape(-1, *[1] * (weight.dim() - 2))
        stages, summed, value = value.abs(), summed + bias.abs(), value + bias
    if activation:
        stages, summed = (stages + value.abs()) * STEEPEST, summed * STEEPEST
        value = ACTIVATIONS[activation](value)
        summed = summed + value.abs()
    if residual is not None:
        stages, summed = stages + value.abs(), summed + residual.abs()
    return ErrorScale(summed, terms, stages)


def input_gradient_scale(
    input_shape: Shape, weight: Tensor, grad_output: Tensor, **window: Any
) -> ErrorScale:
    terms = weight.shape[0] // window.get("groups", 1) * math.prod(weight.shape[2:])
    return ErrorScale(input_gradient(input_shape, weight.abs(), grad_output.abs(), **window), terms)


def weight_gradient_scale(x: Tensor, weight_shape: Shape, grad_output: Tensor, **window: Any) -> ErrorScale:
    terms = grad_output.numel() // max(weight_shape[0], 1)
    return ErrorScale(weight_gradient(x.abs(), weight_shape, grad_output.abs(), **window), terms)


# Cases


@dataclass(frozen=True)
class Layer:
    """One convolution, which gives a case in each direction."""

    x: Shape
    weight: Shape
    window: dict[str, Any] = field(default_factory=dict)
    #: The layouts of x, of the weight and of the output's gradient.
    layouts: Sequence[Callable[[Operand], Operand]] = (Operand.channels_last,) * 3
    dtypes: Sequence[object] = ()
    device: str | None = None

    def laid_out(self, *layouts: Callable[[Operand], Operand]) -> "Layer":
        return replace(self, layouts=layouts * (3 // len(layouts)))

    def on_gpu(self, *dtypes: object) -> "Layer":
        return replace(self, dtypes=dtypes, device="cuda")

    def output(self) -> Operand:
        axes, padding = len(self.weight) - 2, self.window.get("padding", 0)
        sizes = self.x[-axes:]
        if padding != "same":
            settings = (
                0 if padding == "valid" else padding,
                *(self.window.get(name, 1) for name in ("stride", "dilation")),
            )
            each = zip(sizes, self.weight[2:], *(per_axis(value, axes) for value in settings), strict=True)
            sizes = [
                (size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, pad, step, gap in each
            ]
        return self.layouts[2](tensor(*self.x[: -axes - 1], self.weight[0], *sizes))

    def forward(self, **more: Any) -> Case:
        return self._case(
            x=self.layouts[0](tensor(*self.x)), weight=self.layouts[1](tensor(*self.weight)), **more
        )

    def grad_input(self, **more: Any) -> Case:
        return self._case(
            input_shape=tuple(self.x),
            weight=self.layouts[1](tensor(*self.weight)),
            grad_output=self.output(),
            **more,
        )

    def grad_weight(self, **more: Any) -> Case:
        return self._case(
            x=self.layouts[0](tensor(*self.x)),
            weight_shape=tuple(self.weight),
            grad_output=self.output(),
            **more,
        )

    def _case(self, **given: Any) -> Case:
        return Case(**given, **self.window).only(*self.dtypes, device=self.device)


def contiguous(operand: Operand) -> Operand:
    return operand


def dense(x: Shape, weight: Shape, **window: Any) -> Layer:
    return Layer(x, weight, window)


def depthwise(x: Shape, taps: int, **window: Any) -> Layer:
    return dense(x, (x[1], 1, taps, taps), **{"padding": taps // 2, "groups": x[1], **window})


DENSE = dense((2, 16, 9, 10), (24, 16, 3, 3), padding=1)
POINTWISE = dense((3, 24, 5, 8), (40, 24, 1, 1))
PATCH = dense((2, 3, 16, 24), (16, 3, 8, 8), stride=8)
STEM = dense((2, 3, 37, 41), (24, 3, 7, 7), stride=2, padding=3)
DEPTHWISE = depthwise((2, 40, 9, 17), 5)
KINDS = (DENSE, POINTWISE, PATCH, STEM, DEPTHWISE)


def window_layers() -> Iterator[Layer]:
    yield dense((2, 5, 11, 9), (7, 5, 3, 2), stride=(2, 1), padding=(0, 2), dilation=(1, 3))
    yield dense((2, 8, 7, 8), (8, 8, 4, 3), padding="same", dilation=(1, 2))
    yield dense((2, 8, 8, 8), (12, 2, 3, 3), padding="valid", stride=2, groups=4)
    yield dense((1, 4, 3, 3), (8, 1, 3, 3), padding=4, groups=4)  # outputs that see only padding
    yield dense((2, 8, 21), (16, 8, 5), stride=2, padding=2)
    yield dense((8, 21), (6, 4, 4), padding="same", groups=2).laid_out(contiguous)
    yield dense((4, 6, 7), (8, 4, 3, 3)).laid_out(contiguous)
    yield dense((2, 8, 4, 5, 6), (8, 8, 2, 3, 3), stride=(1, 2, 1), padding=1)
    yield dense((3, 4, 5, 6), (5, 3, 3, 1, 2), dilation=(1, 1, 2)).laid_out(contiguous)
    yield dense((0, 8, 5, 5), (8, 8, 3, 3))
    yield dense((1, 1, 1, 1), (1, 1, 1, 1))
    yield dense((65_537, 2, 2, 2), (8, 2, 2, 2), padding=(0, 1)).on_gpu(torch.bfloat16, torch.float32)
    yield dense((8, 64, 28, 28), (128, 64, 3, 3), stride=2, padding=1).on_gpu(torch.bfloat16, torch.float32)


def product_layers() -> Iterator[Layer]:
    yield dense((2, 16, 7, 9), (8, 16, 1, 1), stride=2)
    yield dense((2, 5, 11, 14), (9, 5, 3, 2), stride=(3, 4)).laid_out(contiguous)  # gaps and a remainder
    yield dense((2, 3, 4, 8, 8), (16, 3, 2, 4, 4), stride=(2, 4, 4))
    yield dense((5, 8, 4, 4), (24, 8, 4, 4))  # one window
    yield dense((8, 3, 96, 96), (192, 3, 16, 16), stride=16).on_gpu(*HALVES)


def stem_layers() -> Iterator[Layer]:
    for layer in (
        dense((1, 3, 19, 150), (64, 3, 3, 3), padding=1),
        dense((3, 1, 33, 35), (32, 1, 5, 5), stride=2, padding=2),
        dense((2, 4, 36, 20), (104, 4, 7, 4), stride=(2, 3), padding=(1, 5)),
        dense((2, 3, 75, 290), (96, 3, 11, 11), stride=4, padding=2),
        dense((2, 2, 17, 16), (8, 2, 2, 4), padding="same"),
        dense((48, 3, 100, 140), (64, 3, 7, 7), stride=2, padding=3),  # several tiles for each block
    ):
        yield layer.on_gpu(*HALVES)


def depthwise_layers() -> Iterator[Layer]:
    for taps in range(3, 8):
        for stride in (1, 2):
            yield depthwise((3, 36, 20, 19 + taps), taps, stride=stride).on_gpu(*FLOATS[:3])
    yield depthwise((1, 24, 6, 6), 3, stride=2)
    yield depthwise((2, 17, 2, 3), 7)  # a filter larger than the image
    yield depthwise((2, 16, 12, 16), 3, stride=2, padding=(0, 4))
    yield depthwise((2, 16, 7, 7), 4, padding="same")
    yield depthwise((65_537, 16, 2, 2), 3).on_gpu(torch.bfloat16)
    yield depthwise((16, 144, 57, 30), 3, stride=2).on_gpu(torch.bfloat16)


def layout_layers() -> Iterator[Layer]:
    last = Operand.channels_last
    for layer in KINDS:
        yield from (layer, layer.laid_out(contiguous))
        yield layer.laid_out(last, contiguous, last)
        yield layer.laid_out(lambda operand: operand.channels_last().offset(1))
        yield layer.laid_out(lambda x: x.sliced(2), Operand.transposed, lambda y: y.broadcast(0, 2))
    yield dense((2, 1, 8, 8), (8, 1, 3, 3)).laid_out(contiguous, last, contiguous)


LAYERS = (*window_layers(), *product_layers(), *stem_layers(), *depthwise_layers(), *layout_layers())


def cases(direction: Callable[..., Case], result: Callable[[Layer], Shape]) -> Iterator[Case]:
    yield from map(direction, LAYERS)
    for layer in KINDS:
        yield direction(layer, out=tensor(*result(layer)).sliced(2).offset(1)).only(*FLOATS)
    for layer in (DENSE, POINTWISE):
        yield direction(layer, precision="tf32").only(torch.float32)
    yield direction(DENSE, precision="fp16").only(torch.float16)


def epilogue_cases() -> Iterator[Case]:
    for layer, activation in zip(KINDS, filter(None, ACTIVATIONS), strict=True):
        bias, y = tensor(layer.weight[0]), layer.output()
        for case in (
            layer.forward(bias=bias, activation="relu"),
            layer.forward(bias=bias, activation=activation, residual=y),
            layer.forward(activation="relu", residual=y, out=SameAs("residual")),
            layer.laid_out(contiguous).forward(bias=bias.sliced(2), residual=tensor(y.shape[-1])),
        ):
            yield case.only(*FLOATS)
    wide = tensor(DENSE.weight[0], dtype="int32")
    yield DENSE.forward(bias=wide, residual=replace(DENSE.output(), dtype=torch.int32)).only(torch.int8)


# Benchmarks

TIMED = (
    dense((64, 64, 56, 56), (64, 64, 3, 3), padding=1).on_gpu(*HALVES),
    dense((64, 256, 56, 56), (64, 256, 1, 1)).on_gpu(*HALVES),
    dense((64, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3).on_gpu(*HALVES),
    depthwise((64, 96, 56, 56), 7).on_gpu(*HALVES),
    replace(dense((1, 16, 28, 28), (16, 16, 3, 3), padding=1), dtypes=[torch.float32], device="cpu"),
)


def shared(direction: Callable[[Layer], Case]) -> dict[str, Any]:
    """The fields that the three specs make in the same way."""

    def from_sizes(batch: int, channels: int, height: int, width: int, filters: int, taps: int) -> Case:
        return direction(
            dense((batch, channels, height, width), (filters, channels, taps, taps), padding=taps // 2)
        )

    return {
        "from_sizes": from_sizes,
        "benchmarks": list(map(direction, TIMED)),
    }


# Whether an infinite factor times the padding counts as NaN differs even among PyTorch's own backends.
conv = Spec(
    fused,
    [*cases(Layer.forward, lambda layer: layer.output().shape), *epilogue_cases()],
    (*FLOATS, torch.int8),
    error_scale=layer_scale,
    finite=["weight"],
    **shared(Layer.forward),
)
conv_grad_input = Spec(
    input_gradient,
    list(cases(Layer.grad_input, lambda layer: layer.x)),
    FLOATS,
    error_scale=input_gradient_scale,
    finite=["weight"],
    **shared(Layer.grad_input),
)
conv_grad_weight = Spec(
    weight_gradient,
    list(cases(Layer.grad_weight, lambda layer: layer.weight)),
    FLOATS,
    error_scale=weight_gradient_scale,
    finite=["grad_output"],
    **shared(Layer.grad_weight),
)
