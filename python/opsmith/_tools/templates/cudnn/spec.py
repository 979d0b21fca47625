import torch
from torch import Tensor

from opsmith.spec import Case, ErrorScale, Spec, tensor


def convolve(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    return torch.conv2d(x, weight, stride=stride, padding=padding)


def error_scale(x: Tensor, weight: Tensor, **window: int) -> ErrorScale:
    return ErrorScale(convolve(x.abs(), weight.abs(), **window), terms=weight[0].numel())


def case(batch: int, channels: int, size: int, filters: int, taps: int, **window: int) -> Case:
    x, weight = tensor(batch, channels, size, size), tensor(filters, channels, taps, taps)
    return Case(x=x.channels_last(), weight=weight.channels_last(), **window)


spec = Spec(
    reference=convolve,
    cases=[case(2, 16, 14, 32, 3, padding=1), case(1, 3, 17, 8, 5, stride=2), case(3, 64, 7, 24, 1)],
    dtypes=[torch.bfloat16, torch.float16],
    error_scale=error_scale,
    finite=["x", "weight"],  # engines differ on whether padding times infinity is NaN
    benchmarks=[case(32, 128, 56, 128, 3, padding=1)],
)
