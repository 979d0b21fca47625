"""A call that is like an earlier one takes a shorter path, which must miss no difference between them."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opsmith


def integers(*shape, device, dtype=torch.float32):
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def test_each_call_reads_its_own_operands_and_keeps_none(device):
    pairs = [(integers(24, 16, device=device), integers(16, 8, device=device)) for _ in range(3)]
    results = [opsmith.matmul(a, b) for a, b in pairs]
    assert all(torch.equal(result, a @ b) for result, (a, b) in zip(results, pairs, strict=True))
    used = [weakref.ref(x) for x in (*results, *(x for pair in pairs for x in pair))]
    del pairs, results
    assert not any(reference() is not None for reference in used)


def test_operands_of_one_shape_differ_in_other_ways(device):
    memory, b = integers(600, device=device, dtype=torch.float16), integers(16, 16, device=device)
    square = memory[:256].view(16, 16)
    likes = (
        square,
        square.T,
        memory[1:257].view(16, 16),
        square._neg_view(),
        square.bfloat16(),
        square.float(),
    )
    for a in likes * 2:
        assert torch.equal(opsmith.matmul(a, b.to(a.dtype)).float(), a.float() @ b)


def test_options_count(device):
    a = integers(8, 8, device=device)
    for alpha in (*range(1000, 1020), *(step / 2 for step in range(20))):  # each takes a freed object's place
        assert torch.equal(opsmith.addmm(a, a, a, alpha=alpha + 1), a + (alpha + 1) * (a @ a))
    assert torch.equal(opsmith.linear(a, a, activation="relu"), (a @ a.T).relu())
    assert torch.equal(opsmith.linear(a, a, a[0]), a @ a.T + a[0])
    assert torch.equal(
        opsmith.linear(a, a, residual=a[0] + 1, activation="relu"), (a @ a.T).relu() + a[0] + 1
    )
    opsmith.matmul(a, a)
    with pytest.raises(opsmith.Unsupported):
        opsmith.matmul(a, a, kernel="cpu" if device == "cuda" else "cublas")


def test_a_gradient_is_noticed_on_a_later_call(device):
    a = integers(8, 8, device=device)
    assert not opsmith.matmul(a, a).requires_grad
    assert opsmith.matmul(a.requires_grad_(), a).requires_grad


def test_threads_share_a_call(device):
    def work(value):
        a = torch.full((64, 64), float(value), device=device)
        return all((opsmith.matmul(a, a) == 64 * value**2).all() for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.gpu
def test_pytorchs_precision_is_read_each_time(monkeypatch):
    a = torch.full((512, 512), 1 + 2.0**-16, device="cuda")
    for setting, exact in (("ieee", True), ("tf32", False), ("ieee", True)):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", setting)
        assert (opsmith.matmul(a, a, kernel="cublas")[0, 0].item() > 512) == exact


def test_a_given_output_is_checked_for_overlap_at_each_call(device):
    memory, b = integers(32, 8, device=device), integers(8, 8, device=device)
    for start in (16, 8, 16):
        expected, out = memory[:8] @ b, memory[start : start + 8]
        version = out._version
        assert opsmith.matmul(memory[:8], b, out=out) is out
        assert torch.equal(out, expected)
        assert out._version > version
    with pytest.raises(ValueError, match="out overlaps a"):
        opsmith.matmul(memory[:8], b, out=memory[4:12])


def test_lists_and_dtypes_count_by_value(device):
    x, weight, stride = integers(1, 2, 9, 9, device=device), integers(2, 2, 3, 3, device=device), [1, 1]
    for step in (1, 2, 3, 1):
        stride[1] = step
        expected = torch.nn.functional.conv2d(x, weight, stride=stride)
        assert torch.equal(opsmith.conv(x, weight, stride=stride), expected)
    a = integers(8, 8, device=device, dtype=torch.float16)
    for dtype in (torch.float16, torch.float32) * 2:
        assert opsmith.matmul(a, a, out_dtype=dtype).dtype == dtype
