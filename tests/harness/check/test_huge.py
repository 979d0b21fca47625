"""The case past 2³¹ elements. On the CPU, a lower limit stands for it."""

import pytest
import torch
from torch.nn import functional as F

import opsmith as ops
from opsmith._harness.check import huge

LIMIT = 2**20


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(huge, "LIMIT", LIMIT)
    monkeypatch.setattr(huge, "DEVICES", ("cpu",))


def wrapped(rows, x):
    """Where a narrow offset finds those rows."""
    return rows % (LIMIT // x[0].numel()) if x.numel() > LIMIT else rows


def read(x):
    return x[wrapped(torch.arange(len(x)), x)]


def write_cache(cache, slots, values):
    cache.flatten(0, 1)[slots] = values


def write_cache_wrongly(cache, slots, values):
    cache.flatten(0, 1)[wrapped(slots, cache.flatten(0, 1))] = values


def into(out, a, b):
    assert out.shape == (len(a), b.shape[1]), "out is too small"
    out.copy_(a @ b)


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


CACHE = (torch.randn(5, 4, 32), torch.tensor([3, 17, 8]), torch.randn(3, 32))
OPERATORS = {
    "softmax": (lambda x: read(x).softmax(-1), lambda x: x.softmax(-1), randn((16, 64))),
    "square norm": (
        lambda x, w: F.rms_norm(read(x), w.shape, w),
        lambda x, w: F.rms_norm(x, w.shape, w),
        randn((64, 64), 64),
    ),
    "square product": (lambda a, b: read(a) @ b, lambda a, b: a @ b, randn((32, 32), (32, 32))),
    "transpose": (lambda x: read(x).T.contiguous(), lambda x: x.T.contiguous(), randn((24, 40))),
    "top-k": (lambda x: read(x).topk(3), lambda x: x.topk(3), randn((24, 40))),
    "counted rows": (lambda x, rows: 2 * read(x)[:rows], lambda x, rows: 2 * x, (torch.randn(24, 40), 24)),
    "cache": (write_cache_wrongly, write_cache, CACHE),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_overflow_is_found_and_an_honest_kernel_passes(low_limit, name):
    kernel, reference, example = OPERATORS[name]
    (failure,) = ops.check(kernel, like=reference, examples=[example]).failures
    assert failure.kind == "index-overflow" and "32-bit offset" in failure.message
    honest = ops.check(reference, like=reference, examples=[example])
    assert honest.ok and honest.summaries[0].topics[huge.TOPIC] == "", str(honest)


def test_a_given_output_grows_with_the_inputs(low_limit):
    result = ops.check(into, like=lambda a, b: a @ b, examples=[randn((32, 32), (32, 32), (32, 32))])
    assert result.ok and result.summaries[0].topics[huge.TOPIC] == "", str(result)


@pytest.mark.parametrize("reference", [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x.sum()])
def test_rows_that_mix_are_not_repeated(low_limit, reference):
    result = ops.check(reference, like=reference, examples=[randn((24, 40))])
    assert result.ok and huge.TOPIC not in result.summaries[0].topics


def test_a_refusal_and_a_lack_of_memory_are_listed(low_limit, monkeypatch):
    def careful(x):
        assert x.numel() < LIMIT, "x is too large"
        return 2 * x

    def untested():
        result = ops.check(careful, like=lambda x: 2 * x, examples=[randn((24, 40))])
        assert result.ok
        return "\n".join(result.untested)

    assert "2³¹ elements: declined (AssertionError: x is too large" in untested()
    monkeypatch.setattr(huge, "_free_bytes", lambda device: LIMIT)
    assert "2³¹ elements: it needs" in untested()


def test_a_built_in_operator_passes(low_limit):
    result = ops.check("linear", device="cpu", dtypes=["float32"], cases=["x=12x40,weight=8x40,bias=8"])
    assert result.ok and result.summaries[0].topics[huge.TOPIC] == "", str(result)


@pytest.mark.gpu
@pytest.mark.timing
@pytest.mark.parametrize("wide", [False, True])
def test_a_32_bit_offset_is_found_without_a_fault(wide):
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")

    @triton.jit
    def kernel(x, y, n, WIDE: tl.constexpr, BLOCK: tl.constexpr):
        row, columns = tl.program_id(0), tl.arange(0, BLOCK)
        offsets = (row.to(tl.int64) if WIDE else row) * n + columns
        tl.store(y + offsets, 2 * tl.load(x + offsets, columns < n), columns < n)

    def twice(x):
        y = torch.empty_like(x := x.contiguous())
        kernel[len(x),](x, y, x.shape[1], wide, triton.next_power_of_2(x.shape[1]))
        return y

    torch.cuda.reset_peak_memory_stats()
    result = ops.check(twice, like=lambda x: 2 * x, examples=[torch.randn(32, 512, device="cuda").half()])
    assert [failure.kind for failure in result.failures] == ([] if wide else ["index-overflow"]), str(result)
    assert 8 * 2**30 < torch.cuda.max_memory_allocated() < 13 * 2**30
