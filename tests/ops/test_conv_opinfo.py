"""PyTorch's own samples for conv1d, conv2d and conv3d, forward and backward."""

import warnings

import pytest
import torch

import opsmith as ops

NAMES = ["conv1d", "conv2d", "conv3d"]
# The unit roundoff of the result, and that of the sums.
ROUNDING = {
    torch.bfloat16: (2**-8, 2**-24),
    torch.float16: (2**-11, 2**-24),
    torch.float32: (2**-24, 2**-24),
    torch.float64: (2**-53, 2**-53),
}


@pytest.fixture(scope="module")
def op_infos():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.name.removeprefix("nn.functional."): info for info in op_db}


def truth(function, x, weight, bias, grad, options):
    """The result and both gradients in float64."""
    x, weight = (tensor.cpu().double().requires_grad_() for tensor in (x, weight))
    with warnings.catch_warnings(action="ignore"):
        y = function(x, weight, None if bias is None else bias.cpu().double(), **options)
    return y, *torch.autograd.grad(y, (x, weight), grad.cpu().double())


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_samples(op_infos, device, name, dtype):
    samples = list(op_infos[name].sample_inputs(device, dtype))
    assert samples
    for sample in samples:
        x, (weight, bias), options = sample.input, (*sample.args, None)[:2], sample.kwargs
        y = ops.conv(x, weight, bias, **options, precision="highest")
        grad = torch.randn_like(y)
        results = (
            y,
            ops.conv_grad_input(x.shape, weight, grad, **options, precision="highest"),
            ops.conv_grad_weight(x, weight.shape, grad, **options, precision="highest"),
        )
        given = (x, weight, bias, grad)
        expected = truth(op_infos[name].op, *given, options)
        summed = truth(op_infos[name].op, *(None if each is None else each.abs() for each in given), options)
        stored, accumulated = ROUNDING[dtype]
        # A bias that isn't fused is added to a rounded sum.
        before_bias = truth(op_infos[name].op, x, weight, None, grad, options)
        for result, exact, scale, stage in zip(results, expected, summed, before_bias, strict=True):
            assert result.shape == exact.shape, sample.summary()
            bound = stored * (exact.abs() + stage.abs()) + 16 * accumulated * scale + torch.finfo(dtype).tiny
            assert ((result.cpu().double() - exact).abs() <= bound).all(), sample.summary()


@pytest.mark.parametrize("name", NAMES)
def test_refuses_what_pytorch_refuses(op_infos, name):
    for error in op_infos[name].error_inputs("cpu"):
        sample = error.sample_input
        with pytest.raises((ValueError, TypeError)):
            ops.conv(sample.input, *sample.args, **sample.kwargs)
