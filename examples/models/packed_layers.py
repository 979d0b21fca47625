"""Loads the int4 layers of GPTQ and AWQ checkpoints, by their tensors' names there."""

import torch
from torch import Tensor

import opsmith

#: The nibble in which AWQ keeps each of eight adjacent features.
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def unpack(words: Tensor, nibbles: tuple[int, ...] = tuple(range(8))) -> Tensor:
    """Spreads each int32 of the last dimension into eight codes."""
    shifts = 4 * torch.tensor(nibbles, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts & 15).flatten(-2)


def from_gptq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor
) -> tuple[opsmith.Quantized, Tensor]:
    """Gives the weight and an order of its columns: the layer is `opsmith.linear(x[..., order], weight)`.

    The order brings each group together. It changes nothing unless the checkpoint has `desc_act`.
    """
    order, group = g_idx.argsort(stable=True), int((g_idx == 0).sum())
    zeros = unpack(qzeros) + 1  # The "gptq" format stores each less 1, and "gptq_v2" doesn't.
    codes = unpack(qweight.T)[:, order]
    return opsmith.Quantized.from_parts(codes, scales.T, zeros.T, dtype="int4", block=(1, group)), order


def from_awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> opsmith.Quantized:
    codes, zeros = (unpack(words, AWQ_NIBBLES).T for words in (qweight, qzeros))
    return opsmith.Quantized.from_parts(
        codes, scales.T, zeros, dtype="int4", block=(1, len(qweight) // len(scales))
    )
