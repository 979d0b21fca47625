"""Packs a quantised tensor that comes as plain integers, scales and zero points."""

import math
from typing import Any

import torch
from torch import Tensor

from opsmith._runtime.frameworks import dtype_name

from .blocks import Block, sizes_of
from .reference import pack_int4

#: The least code of each dtype as it is stored, and how many there are.
_RANGES = {"int4": (0, 16), "int8": (-128, 256)}


def packed(integers: Any, scales: Any, zeros: Any, dtype: object, block: Block | None) -> tuple[Any, ...]:
    """Gives the fields of a `Quantized`, which share no memory with the arguments."""
    codes = torch.as_tensor(integers).detach()
    scales = torch.as_tensor(scales, device=codes.device).detach()
    if codes.dim() < 2:
        raise ValueError(f"integers has shape {list(codes.shape)}, but must have at least two dimensions")
    if not scales.is_floating_point():
        raise TypeError(f"scales has dtype {dtype_name(scales.dtype)}, but must be floating-point")
    dense_dtype = scales.dtype if scales.itemsize > 1 else torch.float32
    scales = _for_each_block(scales, codes)
    sizes = _block_of(codes.shape, scales.shape, block)
    scales = scales.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if zeros is not None:
        zeros = _for_each_block(torch.as_tensor(zeros, device=codes.device).detach(), codes)
        if not all(size in (1, wanted) for size, wanted in zip(zeros.shape, scales.shape, strict=False)):
            raise ValueError(
                f"zeros has shape {list(zeros.shape)}, but scales has shape {list(scales.shape)}"
            )
        zeros = zeros.expand(scales.shape)

    wanted = None if dtype is None else dtype_name(dtype)
    if codes.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        if zeros is not None or wanted not in (None, dtype_name(codes.dtype)):
            raise ValueError(f"the codes are {dtype_name(codes.dtype)}, which takes no zeros or other dtype")
        values = codes.clone(memory_format=torch.contiguous_format)
    else:
        values, zeros = _integers(codes, zeros, wanted, scales)
    return values, scales, zeros, tuple(codes.shape), sizes, dense_dtype


def _for_each_block(part: Tensor, codes: Tensor) -> Tensor:
    """A part may be one number, or have one for each row."""
    if part.dim() == 0:
        return part.expand(*codes.shape[:-2], 1, 1)
    return part[..., None] if part.shape == codes.shape[:-1] else part


def _block_of(shape: torch.Size, counts: torch.Size, block: Block | None) -> tuple[int, int]:
    problem = f"integers has shape {list(shape)} and scales has shape {list(counts)}"
    if len(counts) != len(shape) or counts[:-2] != shape[:-2]:
        raise ValueError(
            f"{problem}, but scales must have one value for each block of the last two dimensions"
        )
    if block is None:
        if counts[-1] == shape[-2] != counts[-2]:  # as GPTQ and AWQ store them
            raise ValueError(
                f"{problem}, which has a column for each row of integers: transpose scales and zeros, "
                "or give block= if that shape is meant"
            )
        rows, columns = (_block_size(shape[dim], counts[dim], problem) for dim in (-2, -1))
        return rows, columns
    sizes = sizes_of(block, shape)
    needed = [math.ceil(size / step) for size, step in zip(shape[-2:], sizes, strict=True)]
    if list(counts[-2:]) != needed:
        raise ValueError(f"{problem}, but blocks of {sizes} need shape {[*shape[:-2], *needed]}")
    return sizes


def _block_size(size: int, count: int, problem: str) -> int:
    """Blocks either divide the size, or are a power of two long, with a short one at the end."""
    if count == min(size, 1):
        return max(size, 1)
    steps = [*(2**power for power in range(31)), *([size // count] if count and size % count == 0 else [])]
    fitting = sorted({step for step in steps if step and math.ceil(size / step) == count})
    if len(fitting) != 1:
        why = f"may be either {' or '.join(map(str, fitting))} long" if fitting else "don't divide it evenly"
        raise ValueError(f"{problem}: {count} blocks of {size} {why}, so give block=")
    return fitting[0]


def _integers(codes: Tensor, zeros: Tensor | None, dtype: str | None, scales: Tensor) -> tuple[Tensor, Any]:
    low, high = _span("integers", codes)
    if dtype not in (None, *_RANGES):
        raise ValueError(f"dtype is {dtype!r}, but integers can be stored only as 'int4' or 'int8'")
    for name in [dtype] if dtype else _RANGES:
        least, count = _RANGES[name]
        first = -count // 2 if low < 0 or (high < count // 2 and name == "int8") else 0  # signed or unsigned
        if first <= low and high < first + count:
            break
    else:
        raise ValueError(f"integers go from {low} to {high}, which {name} can't hold")
    shift = least - first
    values = (codes.to(torch.int16) + shift).to(torch.int8).contiguous()
    if zeros is not None or first == 0:
        zeros = torch.zeros_like(scales) if zeros is None else zeros
        lowest, highest = _span("zeros", zeros)
        if lowest + shift < -128 or highest + shift > 127:
            raise ValueError(
                f"zeros go from {lowest} to {highest}, but must be from {-128 - shift} to {127 - shift}"
            )
        zeros = (zeros.to(torch.int16) + shift).to(torch.int8).contiguous()
    return pack_int4(values) if name == "int4" else values, zeros


def _span(name: str, numbers: Tensor) -> tuple[int, int]:
    if numbers.is_floating_point() and (numbers.frac() != 0).any():
        raise ValueError(
            f"{name} holds {numbers[numbers.frac() != 0][0].item()}, but must hold whole numbers"
        )
    return (int(numbers.min()), int(numbers.max())) if numbers.numel() else (0, 0)
