"""The masks, sizes and layouts that every kernel for a pruned weight is checked on."""

from collections.abc import Iterator
from typing import Any

import torch

from opsmith._ops.common.epilogue import ACTIVATIONS
from opsmith._ops.common.patterns import drawn, listed
from opsmith.spec import Case, Operand, _Sparse, sparse, tensor


def blocks(rows: int, columns: int, block: int, sparsity: float, scatter: float = 0) -> _Sparse:
    sizes = f"rows={rows}:columns={columns}:block={block}"
    return sparse(f"generated:blocks:{sizes}:sparsity={sparsity}:scatter={scatter}")


def two_four(rows: int, columns: int) -> _Sparse:
    return sparse(f"generated:two_four:rows={rows}:columns={columns}")


MIXED = blocks(72, 136, 32, 0.6, scatter=0.01)
WEIGHTS = [
    MIXED,
    blocks(200, 200, 64, 0.7),  # with partial blocks at its edges, and empty block rows
    blocks(264, 40, 1, 0.9),
    blocks(33, 67, 4, 0.5),
    two_four(72, 144),
    two_four(16, 24),
    listed("dead-rows-and-columns", 80, [[2 * c for c in row] for row in drawn(30, [9, 0, 0, 30, 1, 0] * 4)]),
    listed("full", 16, [range(16)] * 8),
    listed("unsorted-with-duplicates", 24, drawn(24, [3, 0, 40, 1, 9, 300, 2, 17], repeats=True)),
    listed("strided-values", 32, [range(0, 32, 2)] * 8, lambda values: values.sliced(3).offset(1)),
]
LAYOUTS = (Operand.transposed, Operand.sliced, Operand.offset)
EMPTY = [listed("no-entries", 8, [[]] * 8), listed("no-rows", 4, []), listed("no-columns", 0, [[]] * 2)]


def layer(*rows: int, W: _Sparse, **more: Any) -> Case:
    return Case(x=tensor(*rows, W.shape[1]), W=W, **more)


def layer_cases() -> Iterator[Case]:
    n, k = MIXED.shape
    yield from (layer(19, W=W) for W in WEIGHTS)
    yield from (layer(3, W=W, bias=tensor(W.shape[0]), activation="gelu") for W in (*WEIGHTS, *EMPTY))
    yield from (layer(*rows, W=MIXED) for rows in ((), (0,), (1,), (2, 3, 5)))
    yield from (layer(5, W=MIXED, activation=name, residual=tensor(5, n)) for name in ACTIVATIONS)
    yield from (layer(5, W=MIXED, bias=bias) for bias in (tensor(5, n), tensor(5, 1), tensor()))
    yield layer(2, 5, W=MIXED, residual=tensor(5, n))
    for layout in (*LAYOUTS, lambda dense: dense.padded(8)):
        yield Case(x=layout(tensor(9, k)), W=MIXED)
        yield layer(9, W=MIXED, residual=layout(tensor(9, n)), out=layout(tensor(9, n)))
    yield Case(x=tensor(9, k).broadcast(), W=MIXED)
    yield layer(9, W=MIXED, precision="tf32").only(torch.float32)

    # These wrap around the pipeline several times. The first are small enough for racecheck.
    long = (blocks(64, 1280, 64, 0.25), blocks(64, 1280, 32, 0.25), two_four(64, 2560))
    yield from (layer(16, W=W).only(device="cuda") for W in long)
    large = (blocks(512, 1024, 64, 0.5), blocks(1000, 2048, 32, 0.8, 0.002), two_four(192, 2048))
    for W in large:
        yield from (layer(rows, W=W).only(device="cuda") for rows in (16, 257))
        yield layer(2600, W=W, bias=tensor(W.shape[0]), activation="relu").only(device="cuda")
    for W in (blocks(1024, 256, 64, 0.5), blocks(1000, 512, 32, 0.7)):  # more tiles than a GPU has SMs
        yield layer(9000, W=W).only(torch.bfloat16, device="cuda")
    yield layer(70_000, W=WEIGHTS[5]).only(torch.bfloat16, device="cuda")


def transposed(rows: int, *, W: _Sparse) -> Case:
    return Case(x=tensor(rows, W.shape[0]), W=W)


def masked(case: Case) -> Case:
    return case.replace(weight=tensor(*case.given["W"].shape))


def masked_cases() -> Iterator[Case]:
    yield from (masked(layer(3, W=W, bias=tensor(W.shape[0]), activation="gelu")) for W in (*WEIGHTS, *EMPTY))
    whole = blocks(128, 192, 64, 0.8)  # one of its block rows is empty
    yield from (masked(layer(*rows, W=whole)) for rows in ((), (0,), (2, 3, 5)))
    yield masked(layer(9, W=blocks(96, 160, 32, 0.5), activation="relu", residual=tensor(9, 96)))
    for layout in (*LAYOUTS, Operand.broadcast, lambda dense: dense.padded(256)):
        yield layer(9, W=whole, weight=layout(tensor(*whole.shape)))
    yield masked(layer(9, W=MIXED, out=tensor(9, MIXED.shape[0]).transposed()))
    for W in (blocks(64, 1280, 64, 0.25), blocks(64, 1280, 32, 0.25)):
        yield masked(layer(16, W=W)).only(device="cuda")
    for W in (blocks(512, 1024, 64, 0.5), blocks(992, 2048, 32, 0.8), two_four(192, 2048)):
        yield masked(layer(2600, W=W, bias=tensor(W.shape[0]))).only(device="cuda")


def quantize_cases() -> Iterator[Case]:
    yield from (Case(x=tensor(*shape)) for shape in ((0, 4), (3, 0), (1, 1), (9, 31), (40, 1000)))
    yield from (Case(x=layout(tensor(7, 65))) for layout in LAYOUTS)
    yield Case(x=tensor(4, 8).filled("constant", value=0))
