"""Which kernels attention gets untuned. The simulated GPUs take their launches, but compute nothing."""

import pytest
import torch

import opsmith as ops
from opsmith._ops.attention.lowering import loses


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def masks(length):
    whole = ops.sparse.matrix(torch.ones(length, length).to_sparse())
    yield from ({}, {"causal": True}, {"window": (100, 0)}, {"lengths": empty(4, dtype=torch.int32)})
    yield from ({"mask": empty(4, 1, 1, length, dtype=torch.bool)}, {"mask": empty(8, length, length)})
    yield {"mask": whole.to("cuda")}


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_mask_gets_a_tiled_kernel_in_both_passes(gpus, dim):
    q, k, lse = empty(4, 8, 1024, dim), empty(4, 2, 1024, dim), empty(4, 8, 1024, 2, dtype=torch.float32)
    for given in masks(1024):
        assert ops.explain(ops.attention, q, k, k, **given).plan.kernel == "cute.hopper", given.keys()
        assert ops.attention(q, k, k, **given).shape == q.shape
        name = "_sparse" * isinstance(given.get("mask"), ops.sparse.Matrix) + "_attention_backward"
        for is_deterministic in (False, True):
            with ops.deterministic(is_deterministic):
                plan = ops.explain(name, q, q, k, k, q, lse, **given).plan
            assert plan.kernel == ("cute.ampere" if is_deterministic or dim > 128 else "cute.hopper")


def test_decoding_splits_the_keys_only_to_fill_the_gpu(gpus):
    def splits(batch, keys):
        k = empty(1, 8, keys, 128).expand(batch, -1, -1, -1)
        plan = ops.explain(ops.attention, empty(batch, 32, 1, 128), k, k).plan
        return int(plan.config.removeprefix("splits="))

    assert (splits(1, 32768) >= 16, splits(64, 4096)) == (True, 1)


def test_unmasked_inference_with_heads_of_64_is_left_to_pytorch(gpus):
    def reason(dim, **others):
        return loses(dict.fromkeys(("query", "key", "value"), empty(4, 8, 1024, dim)) | others)

    assert "cuDNN" in reason(64, is_causal=True)
    assert not reason(128, is_causal=True)
    assert not reason(64, attn_mask=empty(4, 1, 1, 1024, dtype=torch.bool))
