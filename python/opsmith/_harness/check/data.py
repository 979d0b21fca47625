"""The kinds of values that inputs are given."""

import random
from typing import Literal

import torch

from opsmith._spec.operand import Operand, distinct_elements, draw

Data = Literal["normal", "integer", "special", "positive", "small", "large"]
ALL_DATA: tuple[Data, ...] = ("normal", "integer", "special", "positive", "small", "large")
_FEWEST_FOR_SPECIAL = 8  # In a smaller operand, one NaN would hide every other result.


def data_for(index: int) -> tuple[Data, ...]:
    """Chooses some kinds for one of many cases. Any six cases in a row get all the pairings."""
    return "normal", "integer", *ALL_DATA[2 : 2 + index % 2], ALL_DATA[3 + index % 3]


def fill_input(operand: Operand, tensor: torch.Tensor, data: Data, seed: int, *, finite: bool) -> None:
    dtype = tensor.dtype
    if data == "integer":
        draw(operand, tensor, seed, "small_integers")
    elif dtype == torch.bool:
        draw(operand, tensor, seed, "small_integers", low=0, high=1)
    elif not (dtype.is_floating_point or dtype.is_complex):
        limits = torch.iinfo(dtype)
        low = 0 if data == "positive" else max(limits.min, -1000)
        draw(operand, tensor, seed, "small_integers", low=low, high=min(limits.max, 1000))
    elif data == "positive":
        draw(operand, tensor, seed, "uniform")
    else:
        draw(operand, tensor, seed, "normal", deviation=_deviation(data, dtype))
        if data == "special" and not finite and not operand._values:
            _plant_special_values(distinct_elements(tensor), seed)


def _deviation(data: Data, dtype: torch.dtype) -> float:
    """The deviation is as far from 1 as leaves room for sums of products in this dtype."""
    if data == "small":
        return 2.0**-2 if dtype.itemsize == 1 else 2.0**-5 if dtype == torch.float16 else 2.0**-14
    if data == "large":
        return 4.0 if dtype.itemsize == 1 or dtype == torch.float16 else 64.0
    return 1.0


def _plant_special_values(tensor: torch.Tensor, seed: int) -> None:
    if tensor.numel() < _FEWEST_FOR_SPECIAL:
        return
    # Libraries don't agree on complex infinities, and e4m3 has none.
    has_infinity = not tensor.is_complex() and tensor.dtype != torch.float8_e4m3fn
    chance = random.Random(seed)
    for value in ("nan", "inf", "-inf") if has_infinity else ("nan",):
        tensor[tuple(chance.randrange(size) for size in tensor.shape)].fill_(float(value))
