"""Triton launchers as users write them, for a GPU. They have no reference."""

import torch
import triton
import triton.language as tl

DEVICE = triton.runtime.driver.active.get_active_torch_device()


@triton.jit
def total_kernel(x, out, count, BLOCK: tl.constexpr):
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        sums += (tl.load(x + start + tl.arange(0, BLOCK)).to(tl.float64) * 0.1).to(tl.float32)
    tl.store(out, tl.sum(sums))


def total(x):
    assert x.is_cuda and x.device == DEVICE
    print("a line of the launcher's own")
    out = torch.empty(1).cuda().to(x.device)
    with torch.cuda.device(x.device):
        block = 512 if torch.cuda.get_device_capability() >= (9, 0) else 256
        total_kernel[(1,)](x, out, x.numel(), block)
    return out


@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 128, 4096)], key=["count"])
@triton.jit
def double_kernel(x, count, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 4096)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 2 * tl.load(x + at, at < count), at < count)


def double(x):
    double_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel())


def needs_a_stream(x):
    torch.cuda.Stream()


def stops_halfway(x):
    total(x)
    needs_a_stream(x)


def does_not_compile(x):
    total_kernel[(1,)](x, x, x.numel(), 3)


examples = [(torch.randn(1024, device="cuda"),)]
