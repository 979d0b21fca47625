"""Pretrained weights and real activations, whose outliers random data lacks."""

import os
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import opsmith as ops


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_gpt2s_linear_layers_are_as_close_to_float64_as_pytorchs(device, dtype):
    path = Path(os.environ.get("OPSMITH_DATA", "")) / "gpt2-block.pt"
    if not path.exists():
        pytest.skip("OPSMITH_DATA has no gpt2-block.pt, which tests/ops/gpt2_block.py makes")
    layers = torch.load(path, map_location=device, weights_only=True)
    assert len(layers) == 4
    for name, tensors in layers.items():
        operands = [tensor.to(dtype) for tensor in tensors]
        exact = F.linear(*(tensor.double() for tensor in operands))
        ours = ops.linear(*operands, kernel="cute" if device == "cuda" else "cpu") - exact
        theirs = F.linear(*operands) - exact
        print(f"{name} {dtype}: {ours.norm() / theirs.norm():.2f}× PyTorch's error")
        assert ours.norm() <= 2 * theirs.norm(), name
        assert ours.abs().max() <= 2 * theirs.abs().max(), name
