"""The specs of the grouped products. Sizes are given as groups, rows in all, K and N."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch

from opsmith._ops.common.draws import log_uniform
from opsmith.spec import Case, Operand, Spec, tensor

from . import autograd, reference

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
Form = Callable[[Operand, int, int, int], Case]


def ends(*values: int) -> Operand:
    return tensor(len(values), dtype="int32").filled(torch.tensor(values, dtype=torch.int32))


def uneven(groups: int, rows: int) -> Operand:
    """Each group's share is from 0.5 to 1.5 of an equal one."""
    chance = Random(groups)
    totals = list(itertools.accumulate(chance.uniform(0.5, 1.5) for _ in range(groups)))
    return ends(*(round(rows * each / totals[-1]) for each in totals))


def of_rows(offsets: Operand, rows: int, k: int, n: int) -> Case:
    return Case(a=tensor(rows, k), b=tensor(offsets.shape[0], k, n).transposed(), offsets=offsets)


def of_terms(offsets: Operand, rows: int, k: int, n: int) -> Case:
    return Case(a=tensor(k, rows).transposed(), b=tensor(rows, n), offsets=offsets)


def cases(form: Form) -> Iterator[Case]:
    yield (usual := form(ends(5, 5, 70, 71, 200), 200, 72, 40))
    a, b = usual.given["a"], usual.given["b"]
    yield form(ends(0, 17, 30), 100, 24, 16)  # rows past the last end
    yield form(ends(40, 10, -3, 60, 2**31 - 1, 20), 90, 16, 24)
    yield form(tensor(37, dtype="int32").offsets_into(150), 150, 8, 8)
    yield form(ends(3, 9).sliced(2), 9, 13, 7)
    for sizes in ((1, 1, 1), (0, 8, 8), (8, 0, 8), (8, 8, 0)):
        yield form(ends(sizes[0]), *sizes)
    yield form(ends(), 4, 8, 8)
    yield usual.replace(a=tensor(*a.shape), b=tensor(*b.shape))
    yield usual.replace(a=tensor(*a.shape).transposed().offset(1), b=tensor(*b.shape).sliced(2))
    yield usual.replace(b=tensor(*b.shape).broadcast())
    yield usual.replace(out_dtype=torch.float32).only(*HALVES)
    shape = (5,) * (len(b.shape) == 2) + (a.shape[0], 40)
    yield usual.replace(out=tensor(*shape).transposed())
    for groups, rows, k, n in (
        (3, 700, 200, 520),
        (70, 90, 328, 776),
        (2, 4500, 64, 264),
        (300, 3000, 136, 136),
    ):
        yield from_sizes(form, groups, rows, k, n).only(*HALVES, device="cuda")


def from_sizes(form: Form, groups: int, rows: int, k: int, n: int) -> Case:
    return form(uneven(groups, rows), rows, k, n)


def draw(form: Form, chance: Random) -> Case:
    """One projection of a GPU's share of the experts of Qwen3, OLMoE or DeepSeek-V2-Lite."""
    groups, inner = chance.choice((8, 16, 32)), chance.choice((768, 1024, 1408))
    k, n = chance.choice(((2048, 2 * inner), (inner, 2048)))
    return from_sizes(form, groups, 8 * log_uniform(chance, 1, 1024), k, n).only(torch.bfloat16)


def shared(form: Form) -> dict[str, Any]:
    def sized(groups: int, rows: int, k: int, n: int) -> Case:
        return from_sizes(form, groups, rows, k, n)

    timed = (8, 8192, 4096, 4096), (128, 32768, 2048, 1536), (128, 256, 768, 2048)
    return {
        "reference": reference.product,
        "cases": list(cases(form)),
        "dtypes": FLOATS,
        "error_scale": reference.product_scale,
        "from_sizes": sized,
        "peers": {"torch": reference.fast_product},
        "benchmarks": [
            *(sized(*sizes).only(torch.bfloat16, device="cuda") for sizes in timed),
            sized(4, 128, 64, 64).only(torch.float32, device="cpu"),
        ],
        "draw": partial(draw, form),
    }


grouped_matmul = Spec(backward=autograd.of_rows, **shared(of_rows))
_grouped_sums = Spec(backward=autograd.of_terms, **shared(of_terms))
