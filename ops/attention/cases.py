"""The masks, sizes and layouts that softmax and attention are checked on."""

from collections.abc import Iterator
from typing import Any

from opsmith._ops.common.patterns import drawn, listed
from opsmith.spec import Case, Operand, _Sparse, sparse, tensor

RAGGED = listed("ragged", 150, drawn(150, [0, 1, 2, 7, 8, 9, 31, 32, 33, 0, 64, 65, 150, 0]))
MESSY = listed("unsorted-with-duplicates", 23, drawn(23, [3, 0, 40, 1, 9], repeats=True))
EMPTY = [listed("no-entries", 5, [[]] * 3), listed("no-rows", 4, []), listed("no-columns", 0, [[]] * 2)]
CAUSAL = listed("causal", 70, [range(row + 1) for row in range(70)])
WINDOW = sparse("generated:window:length=200:reach=9")
BLOCKS = sparse("generated:blocks:rows=140:columns=200:block=64:sparsity=0.7")
# Its second block of queries is empty, and its last rows see their first key only in the last tile of keys.
GAPS = listed("gaps", 200, [[0, 199]] * 3 + [[]] * 257 + [[1, 70]] * 2 + [[198]] * 3)


def softmax_cases() -> Iterator[Case]:
    yield from (Case(A=A) for A in (RAGGED, MESSY, CAUSAL, WINDOW, *EMPTY))
    yield Case(A=listed("one-long-row", 5000, drawn(5000, [2, 4990, 0, 3])))
    yield Case(
        A=listed("strided-values", 40, drawn(40, [5, 0, 33]), lambda values: values.sliced(3).offset(1))
    )
    yield Case(A=RAGGED, out=tensor(RAGGED.nnz).sliced(2))
    yield Case(A=listed("tall", 3, [[0, 1 + row % 2] for row in range(70_000)])).only(device="cuda")


def attention(batch: int, heads: int, dim: int, *, mask: _Sparse, **more: Any) -> Case:
    queries, keys = mask.shape
    k = tensor(batch, heads, keys, dim)
    return Case(q=tensor(batch, heads, queries, dim), k=k, v=k, mask=mask).replace(**more)


def attention_cases() -> Iterator[Case]:
    yield from (attention(1, 2, dim, mask=RAGGED) for dim in (0, 1, 7, 8, 64, 72, 128, 136))
    yield from (attention(1, 1, dim, mask=mask) for mask in (WINDOW, BLOCKS, GAPS) for dim in (32, 128))
    yield from (attention(2, 3, 16, mask=mask) for mask in (MESSY, CAUSAL, *EMPTY))
    yield attention(0, 2, 8, mask=RAGGED)
    yield from (attention(1, 2, 16, mask=CAUSAL, scale=scale) for scale in (0.0, -0.5, 2.0))
    yield from (attention(1, 2, 16, mask=RAGGED, v=tensor(1, 2, 150, width)) for width in (3, 96))
    # A `v` that is filled stays finite, so every kernel meets NaN and infinities in `q` and `k`.
    for mask, dim in ((CAUSAL, 16), (RAGGED, 64), (WINDOW, 128), (GAPS, 32)):
        v = tensor(1, 2, mask.shape[1], dim).filled("normal")
        yield from (attention(1, 2, dim, mask=mask, v=v, scale=scale) for scale in (None, 0.1))
    plain = attention(2, 2, 24, mask=CAUSAL)
    for layout in (Operand.transposed, Operand.sliced, Operand.offset, lambda dense: dense.padded(8)):
        yield plain.replace(**{name: layout(plain.given["q"]) for name in ("q", "k", "v", "out")})
    yield plain.replace(k=plain.given["k"].broadcast(), v=plain.given["v"].broadcast())
    # This mask wraps around the pipeline's stages more than once, and is small enough for racecheck.
    wide = sparse("generated:blocks:rows=16:columns=704:block=16:sparsity=0.1")
    yield from (attention(1, 1, dim, mask=wide).only(device="cuda") for dim in (64, 128))
    yield attention(2, 4, 128, mask=sparse("generated:window:length=1000:reach=256")).only(device="cuda")
    # This has more blocks of queries than a GPU has SMs, so that a persistent CTA takes several.
    yield attention(8, 12, 64, mask=sparse("generated:window:length=600:reach=200")).only(device="cuda")
