"""The roofline model: measured rates give a case's floor, and datasheets rule out impossible times."""

import functools
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from opsmith._harness.bench.operands import Operands
from opsmith._harness.bench.timers import Refusal, timer_on
from opsmith._harness.subjects import Call
from opsmith._spec.case import Arguments

#: Dense 16-bit FLOP/s and bytes/s, by a part of the card's name. The first match counts.
_DATASHEETS = {
    "GH200": (989e12, 4.9e12),
    "H200 NVL": (835e12, 4.8e12),
    "H200": (989e12, 4.8e12),
    "H100 NVL": (835e12, 3.9e12),
    "H100 PCIe": (756e12, 2.0e12),
    "H100": (989e12, 3.35e12),
    "A100": (312e12, 2.04e12),
    "L40S": (362e12, 0.864e12),
    "RTX 4090": (330e12, 1.008e12),
    "RTX 3090 Ti": (160e12, 1.008e12),
    "RTX 3090": (142e12, 0.936e12),
}
_BEYOND_BELIEF = 1.1


@dataclass(frozen=True)
class Work:
    flops: float | None = None
    bytes: float | None = None
    dtype: torch.dtype = torch.float32  #: of the operands
    tf32: bool = False
    tensor_cores: bool = True
    #: Whether `bytes` only adds up the operands, of which a kernel may need a small part.
    guessed: bool = False


def _best_seconds(call: Call, arguments: Arguments, device: torch.device) -> float:
    with timer_on(device) as timer:
        call(arguments)
        replay, _ = timer.prepare(call, Operands(arguments, device, 0, cold=False), nullcontext)
        timer.measure([replay], 5)
    return min(replay.samples)


@functools.cache
def bytes_per_second(device: torch.device) -> float:
    """Returns the faster of reading and of copying a buffer much larger than the caches."""
    data = torch.ones(2**27 if device.type == "cuda" else 2**24, dtype=torch.float32, device=device)
    reading = _best_seconds(lambda given: given["data"].sum(), {"data": data}, device)
    copying = _best_seconds(lambda given: torch.neg(given["data"], out=data), {"data": data}, device)
    return data.nbytes / min(reading, copying / 2)


@functools.cache
def _launch_seconds(device: torch.device) -> float:
    if device.type != "cuda":
        return 0.0
    return _best_seconds(lambda given: given["one"].fill_(1), {"one": torch.ones(1, device=device)}, device)


@functools.cache
def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Returns PyTorch's rate on a large product of zeros, which draw too little power to throttle."""
    size = 512 if device.type != "cuda" else 8192 if dtype.itemsize == 2 else 4096
    a = torch.zeros(size, size, dtype=dtype, device=device)
    return 2 * size**3 / _best_seconds(lambda given: given["a"] @ given["a"].T, {"a": a}, device)


def flops_per_second(device: torch.device, work: Work) -> float:
    """Call it with TF32 off."""
    if work.dtype in (torch.float64, torch.complex128):
        return _product_rate(device, torch.float64)
    if device.type != "cuda" or not work.tensor_cores:
        return _product_rate(device, torch.float32)
    # The share is of the 16-bit rate. Full float32 accuracy takes three 16-bit products.
    share = {1: 2, 2: 1}.get(work.dtype.itemsize, 1 / 2 if work.tf32 else 1 / 3)
    return share * _product_rate(device, torch.float16)


def floor_seconds(device: torch.device, work: Work) -> float | None:
    if not work.flops and not work.bytes:
        return None
    arithmetic = work.flops / flops_per_second(device, work) if work.flops else 0
    return max(arithmetic, (work.bytes or 0) / bytes_per_second(device), _launch_seconds(device))


def datasheet(card: str) -> tuple[float, float] | None:
    return next((peaks for name, peaks in _DATASHEETS.items() if name in card), None)


def refuse_impossible(card: str, work: Work, seconds: float, cold: bool) -> None:
    """A warm cache is faster than memory, so bytes count only with a cold one."""
    if not (peaks := datasheet(card)):
        return
    for amount, peak, unit in (
        (work.flops, peaks[0] * {1: 2, 2: 1}.get(work.dtype.itemsize, 1 / 2), "TFLOP/s"),
        (work.bytes if cold and not work.guessed else None, peaks[1], "TB/s"),
    ):
        if amount and amount / seconds > _BEYOND_BELIEF * peak:
            raise Refusal(
                f"{seconds * 1e6:.3g} µs would be {amount / seconds / 1e12:.4g} {unit}, "
                f"but the datasheet of the {card} gives {peak / 1e12:.4g}"
            )
