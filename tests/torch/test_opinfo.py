"""PyTorch's own samples for its products, forward and backward."""

import pytest
import torch

import opsmith as ops

OURS = {
    "matmul": ops.matmul,
    "mm": ops.matmul,
    "bmm": ops.matmul,
    "addmm": ops.addmm,
    "baddbmm": ops.addmm,
    "nn.functional.linear": ops.linear,
}


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def outcome(function, tensors, options, grad):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*tensors, **options)
    return result, *torch.autograd.grad(result, tensors, grad.to(result))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("name", OURS)
def test_samples(op_db, device, name, dtype):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    samples = [(info.op, x) for info in op_db if info.name == name for x in info.sample_inputs(device, dtype)]
    assert samples
    for theirs, sample in samples:
        tensors, options = [sample.input, *sample.args], sample.kwargs
        grad = torch.randn_like(theirs(*tensors, **options))
        ours = outcome(OURS[name], tensors, options, grad)
        exact = outcome(theirs, [x.to(wide) for x in tensors], options, grad)
        factors = {key: abs(value) for key, value in options.items()}
        summed = outcome(theirs, [x.to(wide).abs() for x in tensors], factors, grad.abs())
        # Sums are in float32 at least. A gradient may be rounded before and after it is scaled or reduced.
        unit = torch.finfo(dtype).eps * (1 if dtype == torch.bfloat16 else 8)
        for result, truth, scale in zip(ours, exact, summed, strict=True):
            assert (result.shape, result.dtype) == (truth.shape, dtype), sample.summary()
            assert ((result - truth).abs() <= unit * scale).all(), sample.summary()
