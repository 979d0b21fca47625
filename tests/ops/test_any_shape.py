"""`cuda.strided` and `cuda.implicit` on random shapes, layouts and configurations, with exact sums."""

import math
from random import Random

import pytest
import torch
from torch.nn import functional as F

import opsmith as ops
from opsmith._runtime.operators import operator_of

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("seed", range(4))]
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def size(chance, most):
    return int(math.exp(chance.uniform(0, math.log(most + 1))))


def integers(chance, shape, dtype, order, gap=0):
    """The tensor lies at any alignment among NaN, which no kernel may read as data, or overwrite."""
    stored, offset = [shape[axis] for axis in order], chance.choice((0, 0, 0, 1, 2, 4))
    stored[-1] += gap
    memory = torch.full((offset + math.prod(stored) + 16,), math.nan, dtype=dtype, device="cuda")
    tensor = memory[offset:-16].view(stored)[..., : stored[-1] - gap]
    return tensor.movedim(list(range(len(order))), order).copy_(torch.randint(-3, 4, shape))


def assert_exact(chance, kernel, function, arguments, expected, out, **options):
    offered = operator_of(function).candidates(*arguments, **options, out=out, kernel=kernel)["candidates"]
    for selector, _ in offered[:1] + chance.sample(offered, min(len(offered), 4)):
        function(*arguments, **options, out=out.fill_(math.nan), kernel=selector)
        shapes = [getattr(each, "shape", each) for each in arguments]
        torch.testing.assert_close(
            out, expected.to(out), rtol=0, atol=0, equal_nan=True, msg=f"{shapes} {options} {selector}"
        )
        assert out.fill_(math.nan)._base.isnan().all()
    return bool(offered)


def test_products(seed):
    chance, taken = Random(seed), 0

    def matrix(rows, columns):
        order = [*range(len(batch)), *chance.sample([len(batch), len(batch) + 1], 2)]
        return integers(chance, (*batch, rows, columns), dtype, order, chance.choice((0, 0, 1, 8)))

    for _ in range(60):
        dtype, batch = chance.choice(DTYPES), chance.choice([(), (size(chance, 300),), (3, size(chance, 9))])
        m, k, n = (size(chance, 70 if batch else most) for most in (900, 5000, 900))
        a, b = matrix(m, k), matrix(k, n)
        if chance.random() < 0.3:
            a[tuple(map(chance.randrange, a.shape))] = math.inf
        taken += assert_exact(
            chance, "cuda.strided", ops.matmul, (a, b), a.double() @ b.double(), matrix(m, n)
        )
    assert taken > 50


def test_convolutions(seed):
    chance, taken = Random(seed), 0

    def image(*shape):
        orders = [*range(len(shape))], [0, *range(2, len(shape)), 1]
        return integers(chance, shape, dtype, chance.choice(orders))

    for _ in range(25):
        dtype, axes, groups = chance.choice(DTYPES), chance.choice((1, 2, 2, 3)), size(chance, 20)
        width = chance.choice((1, 2, 4, 8, 24))
        channels, filters = chance.choice([(width, width), (size(chance, 40), size(chance, 40))])
        taps, stride, dilation = ([size(chance, most) for _ in range(axes)] for most in (4, 2, 2))
        window = {"stride": stride, "dilation": dilation, "padding": chance.randrange(3), "groups": groups}
        x = image(
            size(chance, 5), groups * channels, *(6 + size(chance, 100 // axes**2) for _ in range(axes))
        )
        weight = image(groups * filters, channels, *taps)
        if chance.random() < 0.3:
            x[tuple(map(chance.randrange, x.shape))] = math.inf
        wide = [each.cpu().double().contiguous().requires_grad_() for each in (x, weight)]
        y = getattr(F, f"conv{axes}d")(*wide, **window)
        dx, dw = torch.autograd.grad(y, wide, (dy := image(*y.shape)).cpu().double())
        window["precision"] = chance.choice(("highest", "tf32")) if dtype == torch.float32 else "highest"
        for function, arguments, expected in (
            (ops.conv, (x, weight), y.detach()),
            (ops.conv_grad_input, (x.shape, weight, dy), dx),
            (ops.conv_grad_weight, (x, weight.shape, dy), dw),
        ):
            taken += assert_exact(
                chance, "cuda.implicit", function, arguments, expected, image(*expected.shape), **window
            )
    assert taken > 70
