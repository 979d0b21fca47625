"""Transposed convolution. test_kernels.py checks each kernel's values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import opsmith as ops

WINDOWS = [
    {},
    {"stride": 2, "padding": 1, "output_padding": 1},
    {"stride": (3, 1), "padding": (0, 2), "output_padding": (2, 0), "groups": 2},
    {"dilation": 3, "stride": (1, 2), "output_padding": 2},
]


def operands(device, groups=1, **_):
    shapes = (2, 4, 5, 6), (4, 3, 3, 2), (3 * groups,)
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    grad = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)))


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("window", WINDOWS)
def test_it_and_its_gradients_are_pytorchs(device, window, activation):
    inputs = operands(device, **window)
    theirs = getattr(F, activation or "", lambda y: y)(F.conv_transpose2d(*inputs, **window))
    assert_same_with_gradients(ops.conv_transpose(*inputs, **window, activation=activation), theirs, inputs)


def test_second_derivatives_and_vmap(device):
    x, weight, bias = operands(device)
    assert torch.autograd.gradgradcheck(
        lambda *inputs: ops.conv_transpose(*inputs, **WINDOWS[1]),
        (x, weight, bias),
        fast_mode=True,
        nondet_tol=1e-9,
    )
    each = torch.vmap(lambda image: ops.conv_transpose(image, weight, bias))(x)
    torch.testing.assert_close(each, F.conv_transpose2d(x, weight, bias))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": torch.ones(2, 5, 4, 4)}, "the input must have 4 channels"),
        ({"x": torch.ones(4, 4)}, "must have 4 dimensions"),
        ({"bias": torch.ones(4)}, r"bias has shape \[4\], but must have shape \[3\]"),
        ({"output_padding": 1}, "must be less than the stride or the dilation"),
        ({"padding": 3}, "leaves no result"),
        ({"groups": 3}, "4 input channels don't divide into 3 groups"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.conv_transpose(**{"x": torch.ones(2, 4, 4, 4), "weight": torch.ones(4, 3, 3, 3)} | changes)


@pytest.mark.parametrize("window", WINDOWS[:3])
def test_use_takes_it_and_its_gradients(device, window):
    inputs = operands(device, **window)
    with ops.use() as usage:
        ours = F.conv_transpose2d(*inputs, **window)
    assert_same_with_gradients(ours, F.conv_transpose2d(*inputs, **window), inputs)
    assert usage.taken == {"conv_transpose": 1, "conv": 1, "conv_grad_weight": 1}


@pytest.mark.gpu
def test_use_gives_it_to_a_kernel_of_conv_grad_input():
    inputs = operands("cuda")
    with ops.use("cudnn") as usage:
        ours = F.conv_transpose2d(*inputs, **WINDOWS[1])
    torch.testing.assert_close(ours, F.conv_transpose2d(*inputs, **WINDOWS[1]))
    assert usage.taken == {"conv_grad_input": 1}


def test_the_backend_fuses_it(device):
    first, second = nn.ConvTranspose2d(8, 8, 4, 2, 1, bias=False), nn.ConvTranspose2d(8, 3, 3, 2, 1, 1)
    model = (
        nn.Sequential(first, nn.BatchNorm2d(8), nn.ReLU(), second, nn.ReLU()).to(device, torch.float64).eval()
    )
    compiled = torch.compile(model, backend="opsmith", fullgraph=True, dynamic=True)
    for size in (5, 7):
        x = torch.randn(2, 8, size, size + 1, dtype=torch.float64, device=device, requires_grad=True)
        assert_same_with_gradients(compiled(x), model(x), [x, *model.parameters()])
    with torch.no_grad():
        report = ops.partition_report(model, x)
    assert [(each.operator, each.fused) for each in report.taken] == [
        ("conv_transpose", ()),
        ("conv_transpose", ("bias", "relu")),
    ]


def test_bench_times_it(device):
    x, weight = torch.randn(2, 8, 6, 6, device=device), torch.randn(8, 4, 3, 3, device=device)
    assert ops.bench(ops.conv_transpose, {"x": x, "weight": weight, "stride": 2}, rounds=3).ok
