"""A softmax in Triton, over the last dimension.

opsmith check examples/bring/softmax.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

WIDEST = 32768  # A row is held in registers.


@triton.jit
def _kernel(x, out, width, row_stride, column_stride, BLOCK: tl.constexpr):
    # Offsets are 64-bit, so that large tensors don't overflow them.
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns * column_stride, inside, -float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values))
    tl.store(out + row * width + columns, powers / tl.sum(powers), inside)


def softmax(x):
    width = x.shape[-1]
    if width > WIDEST or x.dtype == torch.float64:
        raise NotImplementedError(f"it takes rows of up to {WIDEST} elements, and no float64")
    out = x.new_empty(x.shape)
    if x.numel():
        rows, block = x.reshape(-1, width), triton.next_power_of_2(width)
        _kernel[(len(rows),)](rows, out, width, *rows.stride(), block, num_warps=4 if block < 4096 else 16)
    return out


def reference(x):
    return x.softmax(-1)


examples = [(torch.randn(12, 500),), (torch.randn(2, 3, 1024, dtype=torch.float16),)]
