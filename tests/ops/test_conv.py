"""Convolution's arguments, formats and hard cases. The checker's generated tests cover the spec's cases."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import opsmith as ops
from opsmith._runtime.operators import operator_of
from opsmith.spec import Case, tensor
from opsmith.testing import assert_correct

LAST = torch.channels_last


def integers(*shape, device="cpu", dtype=torch.float32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def on_every_kernel(function, *args, **options):
    """The result from each kernel that accepts the call."""
    candidates = operator_of(function).candidates(*args, **options)["candidates"]
    names = sorted({selector.split(":")[0] for selector, _ in candidates})
    assert names
    return {name: function(*args, **options, kernel=name) for name in names}


def assert_all_equal(results, expected):
    for name, result in results.items():
        assert torch.equal(result.double().cpu(), expected.double().cpu()), name


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        ((1, 5, 8, 8), (4, 2, 3, 3), {"groups": 2}, "5 channels, but groups=2 needs 2 × 2"),
        ((1, 4, 8, 8), (3, 2, 3, 3), {"groups": 2}, "3 output channels don't divide into 2 groups"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"groups": 0}, "groups is 0"),
        ((1, 4, 8, 2), (4, 4, 3, 3), {"padding": 1, "dilation": 2}, "spans 5, .* padded input's 4"),
        ((1, 4, 8, 8), (4, 4, 0, 3), {}, "a filter's sizes must be from 1"),
        ((1, 4, 8, 8), (4, 4), {}, "3, 4 or 5 dimensions"),
        ((8, 8), (4, 4, 3, 3), {}, "4 dimensions, or 3 without a batch"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"stride": (1, 1, 1)}, r"stride is \[1,1,1\].* 2 spatial"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"stride": (1, 0)}, r"stride is \[1,0\], but must be at least 1"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"padding": -1}, "padding .* at least 0"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"dilation": 2**62}, "dilation .* at most"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"padding": "same", "stride": 2}, "'same', which needs stride 1"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"padding": "full"}, "'full'"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"bias": torch.ones(3)}, r"bias has shape \[3\].* \[4\]"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"residual": torch.ones(8, 8)}, r"\[8,8\].* \[1,4,6,6\]"),
        ((1, 4, 8, 8), (4, 4, 3, 3), {"out": torch.ones(1, 4, 6)}, r"\[1,4,6\].* \[1,4,6,6\]"),
    ],
)
def test_shapes_that_do_not_fit_are_named(x, weight, options, message):
    with pytest.raises(ValueError, match=message):
        ops.conv(torch.ones(x), torch.ones(weight), **options)


def test_gradients_check_their_shapes():
    x, weight, wrong = torch.ones(2, 4, 8, 8), torch.ones(6, 4, 3, 3), torch.ones(2, 6, 8, 8)
    with pytest.raises(ValueError, match=r"grad_output has shape \[2,6,8,8\].* \[2,6,6,6\]"):
        ops.conv_grad_input(x.shape, weight, wrong)
    with pytest.raises(ValueError, match=r"grad_output has shape \[2,6,8,8\].* \[2,6,6,6\]"):
        ops.conv_grad_weight(x, weight.shape, wrong)
    with pytest.raises(ValueError, match=r"input_shape is \[-2,4,8,8\].* negative"):
        ops.conv_grad_input((-2, 4, 8, 8), weight, wrong)


def test_dtypes_that_do_not_fit_are_named():
    x, weight = torch.ones(1, 2, 4), torch.ones(2, 2, 1)
    with pytest.raises(TypeError, match="weight has dtype float16, but x has dtype float32"):
        ops.conv(x, weight.half())
    with pytest.raises(TypeError, match="x has dtype int64"):
        ops.conv(x.long(), weight.long())
    with pytest.raises(TypeError, match="bias has dtype int8, but the result has dtype int32"):
        ops.conv(x.char(), weight.char(), torch.ones(2).char())
    with pytest.raises(TypeError, match="needs a floating-point dtype"):
        ops.conv(x.char(), weight.char(), activation="relu")
    with pytest.raises(TypeError, match="weight has dtype int8"):
        ops.conv_grad_input(x.shape, weight.char(), x.char())


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_results_keep_the_input_format(device, axes, channels_last):
    def in_format(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else tensor.contiguous()

    x, weight = (
        in_format(integers(2, 4, *[5] * axes, device=device)),
        integers(6, 4, *[3] * axes, device=device),
    )
    y = ops.conv(x, weight)
    for result in (y, ops.conv_grad_input(x.shape, weight, y), ops.conv_grad_weight(x, weight.shape, y)):
        assert result.stride() == in_format(result).stride()


def test_sums_of_nothing_are_zero(device):
    bias = integers(3, device=device)
    no_channels = ops.conv(torch.ones(2, 0, 4, device=device), torch.ones(3, 0, 2, device=device), bias)
    assert torch.equal(no_channels, bias[:, None].expand(2, 3, 3))
    x, grad = torch.ones(0, 2, 4, device=device), torch.ones(0, 3, 3, device=device)
    out = torch.ones(3, 2, 2, device=device)
    assert not ops.conv_grad_weight(x, out.shape, grad, out=out).any()


def test_numpy_arrays_with_negative_strides():
    x, weight = integers(2, 3, 6, 7), integers(4, 3, 2, 3)
    result = ops.conv(x.numpy()[:, ::-1, :, ::-1], weight.numpy()[::-1], padding=1)
    np.testing.assert_array_equal(result, functional.conv2d(x.flip(1, 3), weight.flip(0), padding=1))


def test_int8_sums_are_exact_past_float32(device):
    x = torch.full((1, 2048, 3, 3), 127, dtype=torch.int8, device=device).contiguous(memory_format=LAST)
    x[0, 0, 0, 0] = 126
    weight = torch.full((16, 2048, 3, 3), -127, dtype=torch.int8, device=device)
    assert_all_equal(on_every_kernel(ops.conv, x, weight), torch.full((1, 16, 1, 1), 127 - 2048 * 9 * 127**2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, LAST])
def test_strided_depthwise_weight_gradient(device, dtype, memory_format):
    x, grad = (
        torch.ones(1, 24, n, n, device=device, dtype=dtype).to(memory_format=memory_format) for n in (6, 3)
    )
    results = on_every_kernel(ops.conv_grad_weight, x, (24, 1, 3, 3), grad, stride=2, padding=1, groups=24)
    assert_all_equal(results, torch.tensor([[4, 6, 6], [6, 9, 9], [6, 9, 9]]).expand(24, 1, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_one_channel_with_a_channels_last_weight(device, dtype):
    x, weight = (
        integers(2, 1, 9, 9, device=device, dtype=dtype),
        integers(8, 1, 3, 3, device=device, dtype=dtype),
    )
    results = on_every_kernel(ops.conv, x, weight.as_strided(weight.shape, (9, 1, 3, 1)))
    assert_all_equal(results, functional.conv2d(x.cpu().float(), weight.cpu().float()))


@pytest.mark.parametrize(("channels", "groups"), [(2, 1), (8, 8)])
def test_batch_of_65537(device, channels, groups):
    x = integers(65_537, channels, 1, 2, dtype=torch.float16).contiguous(memory_format=LAST)
    weight = integers(8, channels // groups, 3, 3, dtype=torch.float16)
    results = on_every_kernel(ops.conv, x.to(device), weight.to(device), padding=1, groups=groups)
    assert_all_equal(results, functional.conv2d(x.float(), weight.float(), padding=1, groups=groups))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "taps", "groups"), [(16, 3, 1), (16, 1, 1), (1, 3, 1), (16, 3, 16)])
def test_output_past_2_to_the_31(channels, taps, groups):
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    x = torch.ones(2049, 256, 256, channels, dtype=torch.bfloat16, device="cuda").permute(0, 3, 1, 2)
    x[-1] = 2
    weight = torch.ones(16, channels // groups, taps, taps, dtype=torch.bfloat16, device="cuda")
    out = torch.zeros(2049, 256, 256, 16, dtype=torch.bfloat16, device="cuda").permute(0, 3, 1, 2)
    ops.conv(x, weight, padding=taps // 2, groups=groups, out=out)
    ends = [0, 1024, 2047, 2048]
    assert torch.equal(out[ends], functional.conv2d(x[ends], weight, padding=taps // 2, groups=groups))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x", "weight", "options", "kernel"),
    [
        ((32, 3, 192, 192), (32, 3, 5, 5), {"stride": 2}, "cuda.stem"),
        ((32, 3, 192, 192), (640, 3, 16, 16), {"stride": 16}, "cuda.matmul"),
        ((32, 128, 40, 40), (128, 1, 5, 5), {"groups": 128}, "cuda.depthwise"),
        ((32, 128, 40, 40), (128, 128, 3, 3), {}, "cudnn"),
    ],
)
def test_untuned_choice(x, weight, options, kernel):
    x, weight = (
        integers(*shape, device="cuda", dtype=torch.float16).to(memory_format=LAST) for shape in (x, weight)
    )
    y = ops.conv(x, weight, **options)
    for function, args in (
        (ops.conv, (x, weight)),
        (ops.conv_grad_input, (x.shape, weight, y)),
        (ops.conv_grad_weight, (x, weight.shape, y)),
    ):
        assert operator_of(function).candidates(*args, **options)["candidates"][0][0].split(":")[0] == kernel


@pytest.mark.parametrize(("taps", "stride", "padding"), [(1, 2, 1), (2, 2, 3), (2, 3, 4)])
def test_windows_that_all_miss_the_image_can_be_checked(device, taps, stride, padding):
    operands = {"x": tensor(2, 2, 1).channels_last(), "weight": tensor(16, 2, taps), "bias": tensor(16)}
    case = Case(**operands, stride=stride, padding=padding, dilation=2)
    assert_correct("conv", device=device, dtypes=[torch.float32, torch.bfloat16], cases=[case])
