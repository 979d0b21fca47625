"""The masks and heads that `opsmith bench --draw` picks from."""

from collections.abc import Callable
from functools import partial
from random import Random

from opsmith._ops.common.draws import USUAL, batch_size, log_uniform
from opsmith.spec import Case, _Sparse, sparse

from . import cases


def _window(chance: Random) -> _Sparse:
    length = log_uniform(chance, 256, 4096)
    return sparse(f"generated:window:length={length}:reach={log_uniform(chance, 16, length // 4)}")


def _blocks(chance: Random) -> _Sparse:
    length, block = 128 * log_uniform(chance, 4, 32), chance.choice((32, 64, 128))
    sizes = f"rows={length}:columns={length}:block={block}"
    return sparse(f"generated:blocks:{sizes}:sparsity={chance.choice((0.5, 0.75, 0.9))}")


def _attention(draw_mask: Callable[[Random], _Sparse], chance: Random) -> Case:
    mask, heads, dim = draw_mask(chance), chance.choice((8, 12, 16, 32)), chance.choice((32, 64, 64, 80, 128))
    # PyTorch may hold all the scores.
    batch = batch_size(chance, 32, (heads * mask.shape[0] * size for size in (4 * dim, mask.shape[1])))
    return cases.attention(batch, heads, dim, mask=mask).only(*USUAL)


def _softmax(draw_mask: Callable[[Random], _Sparse], chance: Random) -> Case:
    return Case(A=draw_mask(chance)).only(*USUAL)


_MASKS = {"window": _window, "blocks": _blocks}
ATTENTION = {name: partial(_attention, mask) for name, mask in _MASKS.items()}
SOFTMAX = {name: partial(_softmax, mask) for name, mask in _MASKS.items()}
