"""Writes new tokens' keys and values into their slots of a KV cache, in Triton.

The reference mutates the caches, so the checker compares them, and sees that no other slot changes.

opsmith check examples/bring/write_kv_cache.py

Without a GPU, set TRITON_INTERPRET=1.
"""

import torch
import triton
import triton.language as tl

from opsmith.spec import tensor

BLOCK = 1024


@triton.jit
def _kernel(new, cache, slots, new_strides, cache_strides, slot_stride, heads, width, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    offsets = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    head, column = offsets // width, offsets % width
    source = new + token * new_strides[0] + head * new_strides[1] + column * new_strides[2]
    target = cache + slot * cache_strides[0] + head * cache_strides[1] + column * cache_strides[2]
    tl.store(target, tl.load(source, head < heads), head < heads)


def write_kv_cache(key, value, key_cache, value_cache, slots):
    """Keys are [tokens, heads, width], and caches [slots, heads, width]. No slot may be named twice."""
    pairs = (key, key_cache), (value, value_cache)
    if any(new.shape != (len(slots), *cache.shape[1:]) for new, cache in pairs):
        raise NotImplementedError("it doesn't broadcast")
    for new, cache in pairs:
        tokens, heads, width = new.shape
        if new.numel():
            grid = tokens, triton.cdiv(heads * width, BLOCK)
            _kernel[grid](
                new, cache, slots, new.stride(), cache.stride(), slots.stride(0), heads, width, BLOCK
            )


def reference(key, value, key_cache, value_cache, slots):
    key_cache[slots] = key
    value_cache[slots] = value


# Described indices stay valid when the checker changes the sizes, which a tensor's own values might not.
examples = [
    (
        *(torch.randn(length, 4, 64, dtype=torch.float16) for length in (5, 5, 48, 48)),
        tensor(5).unique_indices_into(48),
    )
]
