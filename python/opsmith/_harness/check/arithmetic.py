"""How much error honest arithmetic makes, and PyTorch's settings for the same arithmetic."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Summation:
    #: The most that one sum may be off, relative to the sum of its terms' magnitudes.
    worst: float
    #: The most that the root-mean-square error may be on zero-mean data, relative to the sums' own size.
    typical: float
    #: Integers sum exactly while their magnitudes total no more than this.
    exact_up_to: float


def unit_roundoff(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2


def summation(dtype: torch.dtype, precision: str, on_gpu: bool, terms: int) -> Summation:
    """For a sum of `terms` products of `dtype`, in any order."""
    root = math.sqrt(terms)
    # Rounding to nearest errs in either direction, so errors grow as the root of their number.
    worst, typical, exact_up_to = 16 + 3 * root, 2 + root / 2, 2.0**24
    if dtype in (torch.float64, torch.complex128):  # the reference errs as much as the kernel may
        return Summation(worst * 2**-52, typical * 2**-52, 2.0**53)
    if dtype.is_complex:
        worst, typical = 2 * worst, 2 * typical
    narrow = dtype.is_floating_point and dtype.itemsize < 4
    if on_gpu and (narrow or precision != "highest"):  # tensor cores truncate, so their errors add up
        worst, typical = worst + terms / 4, typical + terms / 8
    worst, typical = worst * 2**-24, typical * 2**-24
    if on_gpu and narrow and dtype.itemsize == 1:  # 14 bits, and promoted to float32 every 128 terms
        worst, typical, exact_up_to = worst + (4 + min(terms, 128)) * 2**-14, typical + 2**-11, 2.0**12
    if precision != "highest" and not narrow:  # both factors may be cut to 11 bits
        worst, typical = worst + 2**-9, typical + 2**-9
    if precision == "fp16":
        worst, typical, exact_up_to = worst + (4 + root) * 2**-11, typical + (2 + root / 2) * 2**-11, 2.0**11
    return Summation(worst, typical, exact_up_to)


@contextlib.contextmanager
def torch_precision(precision: str) -> Iterator[None]:
    """Holds PyTorch to `precision`. By default it takes liberties that no kernel here is allowed."""
    matmul = torch.backends.cuda.matmul
    fp32 = "ieee" if precision == "highest" else "tf32"
    wanted = [
        (matmul, "fp32_precision", fp32),
        (torch.backends.cudnn.conv, "fp32_precision", fp32),  # type: ignore[attr-defined]
        (matmul, "allow_fp16_reduced_precision_reduction", False),
        (matmul, "allow_bf16_reduced_precision_reduction", False),
        (matmul, "allow_fp16_accumulation", False),
    ]
    with contextlib.ExitStack() as restore, torch.no_grad():
        for owner, name, value in wanted:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
