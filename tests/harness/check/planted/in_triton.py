"""The operators and faults of rows.cu, apart from those in shared memory, which Triton manages."""

import torch
import triton
import triton.language as tl


@triton.jit
def total_of(terms, columns, width, FAULT: tl.constexpr):
    terms = tl.where(columns < (width // 4 * 4 if FAULT == "tail" else width), terms, 0.0)
    if FAULT == "half_sums":
        total = tl.zeros((), tl.float16)
        for start in range(0, width, 4):
            total += tl.sum(tl.where(columns // 4 == start // 4, terms, 0.0)).to(tl.float16)
        result = total.to(tl.float32)
    else:
        result = tl.sum(terms)
    return result


@triton.jit
def normalize(x, out, width, row_stride, step, KIND: tl.constexpr, FAULT: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0) if FAULT == "narrow_offsets" else tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    values = tl.load(x + row * row_stride + columns * step, inside, 0.0).to(tl.float32)
    if KIND == "softmax" or KIND == "log_softmax":
        top = tl.max(tl.where(inside, values, float("-inf")))
        if FAULT == "zero_start" or FAULT == "stand_in":
            top = tl.maximum(top, 0.0 if FAULT == "zero_start" else -1e30)
        total = total_of(tl.exp(values - top), columns, width, FAULT)
        result = tl.exp(values - top) / total if KIND == "softmax" else values - top - tl.log(total)
    else:
        mean = total_of(values, columns, width, FAULT) / width if KIND == "layer_norm" else 0.0
        if FAULT == "one_pass":
            variance = total_of(values * values, columns, width, FAULT) / width - mean * mean
        else:
            variance = total_of((values - mean) * (values - mean), columns, width, FAULT) / width
        result = (values - mean) / tl.sqrt(variance + 1e-5)
    tl.store(out + row * width + columns, result, inside)


@triton.jit
def add_batches(x, y, out, size, y_step, BLOCK: tl.constexpr):
    batch, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + batch * size + at, at < size) + tl.load(y + batch * y_step + at, at < size)
    tl.store(out + batch * size + at, total, at < size)


def add(x, y):
    """It remembers that y may have a batch of 1, and forgets that x may."""
    assert x.is_contiguous() and y.is_contiguous()
    out, size = x.new_empty(torch.broadcast_shapes(x.shape, y.shape)), x.shape[1] * x.shape[2]
    add_batches[len(out), triton.cdiv(size, 256)](x, y, out, size, size * (len(y) > 1), 256)
    return out


def launcher(kind, fault):
    if kind == "add":
        return add

    def launch(x):
        out, width = torch.empty(x.shape, dtype=x.dtype, device=x.device), x.shape[1]
        strides = (width, 1) if fault == "contiguous" else x.stride()
        if fault == "aligned":
            x = x.as_strided(x.shape, x.stride(), x.storage_offset() - x.data_ptr() % 16 // x.itemsize)
        normalize[len(x),](x, out, width, *strides, kind, fault, triton.next_power_of_2(width))
        return out

    return launch
