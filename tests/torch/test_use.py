"""`opsmith.use`, on models that know nothing of Opsmith."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import opsmith as ops
from opsmith._torch.lowering import fallbacks


def test_a_users_gemm_and_convolution_take_a_training_step_eager_and_compiled():
    subprocess.run([sys.executable, Path(__file__).with_name("own_kernels_step.py")], check=True)


def test_a_transformer_layer_forward_and_backward(device):
    theirs = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True, device=device)
    ours, x = copy.deepcopy(theirs), torch.randn(2, 9, 32, device=device)
    with ops.use() as usage:
        y = ours(x)
    forward = usage.taken.total()
    for result in (y, theirs(x)):
        result[..., 0].sum().backward()
    assert (forward, usage.taken.total()) == (4, 11)
    assert ["attention" in decline.operator for decline in usage.declined] == [True, True]
    torch.testing.assert_close(y, theirs(x))
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, theirs)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_every_spelling_is_routed(device, mode):
    x, images = torch.randn(3, 4, 4, device=device), torch.randn(2, 4, 5, 5, device=device)
    filters = torch.randn(4, 4, 2, 2, device=device).to(memory_format=torch.channels_last)
    functions = [
        lambda: x @ x,
        lambda: x[0] @ x[0, 0],
        lambda: x[0, 0] @ x[0, 1],
        lambda: torch.einsum("bij,bkj->bik", x, x),
        lambda: F.linear(x, x[0], x[0, 0]),
        lambda: torch.baddbmm(x, x, x, alpha=2, beta=0.5),
        lambda: x[0].clone().addmm_(x[1], x[2], beta=3),
        lambda: x.clone().baddbmm_(x, x),
        lambda: x[0, 0].clone().addmv_(x[1], x[2, 0], alpha=2),
        lambda: torch.mm(x[0], x[1], out=x.new_empty(4, 4)),
        lambda: F.conv1d(x, x[..., :2], padding="valid"),
        lambda: F.conv2d(images, filters, x[0, 0]),
    ]
    for function in functions:
        with mode(), ops.use() as usage:
            result = function()
        assert usage.taken.total() == 1, usage
        torch.testing.assert_close(result, function(), check_stride=True)


def test_what_we_dont_support_stays_with_pytorch_and_so_do_its_errors():
    whole, x = torch.randint(-9, 9, (8, 8), dtype=torch.int8), torch.randn(1, 2, 4)
    window = {"output_padding": 1, "dilation": 2}
    with ops.use() as usage:
        product, upsampled = whole @ whole, F.conv_transpose1d(x, x.transpose(0, 1), **window)
        with pytest.raises(RuntimeError, match="must be a matrix"):
            torch.mm(x, x.mT)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            x[0] @ x[0]
    assert torch.equal(product, whole @ whole)
    assert torch.equal(upsampled, F.conv_transpose1d(x, x.transpose(0, 1), **window))
    assert not usage.taken
    assert [(decline.reason, decline.ran_by) for decline in usage.declined] == [
        ("int8 isn't a floating-point dtype", "PyTorch"),
        ("its output_padding isn't less than its stride", "PyTorch"),
    ]


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        result = x @ x
        x.sum()  # the result isn't the last tensor that it makes
        return result

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad @ x.T + x.T @ grad


@pytest.mark.parametrize(
    ("function", "in_backward"),
    [
        (lambda x: checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=True), 3),
        (lambda x: checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False), 3),
        (Squared.apply, 2),
        (lambda x: torch.addbmm(x, x[None], x[None]), 2),
    ],
    ids=["reentrant", "checkpoint", "function", "declined"],
)
def test_every_node_of_the_block_runs_backward_under_it(device, function, in_backward):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    with ops.use() as usage:
        result = function(x)
    usage.taken.clear()
    result.sum().backward()
    assert usage.taken.total() == in_backward
    ours, x.grad = x.grad, None
    function(x).sum().backward()
    assert usage.taken.total() == in_backward
    torch.testing.assert_close(ours, x.grad)


def test_a_kernel_that_declines_is_reported_and_another_runs():
    x = torch.randn(4, 4)
    with pytest.warns(RuntimeWarning, match="cublas ran nothing, and declined 2"), ops.use("cublas") as usage:
        results = x @ x, x @ x
    torch.testing.assert_close(results, (x @ x, x @ x))
    ((decline, count),) = usage.declined.items()
    assert (decline.problem, decline.ran_by, count) == ("a=float32[4,4] b=float32[4,4]", "Opsmith", 2)
    assert "it runs on a GPU" in decline.reason


def test_a_float16_product_isnt_parted_from_its_alpha():
    x = torch.full((4, 4), 200.0)
    for dtype, operators in ((torch.float32, ["addmm", "linear", "matmul"]), (torch.float16, ["addmm"])):
        arguments = dict.fromkeys("abc", x.to(dtype)) | {"alpha": 0.01}
        assert ["addmm", *(form.operator for form in fallbacks()["addmm"].simpler(arguments))] == operators


def test_it_holds_on_one_thread_and_needs_a_kernel_that_exists():
    x = torch.ones(2, 2)
    with ops.use() as usage, ThreadPoolExecutor(1) as pool:
        pool.submit(torch.mm, x, x).result()
    assert not usage.taken
    with (
        pytest.raises(ValueError, match=r"kernel is 'cuBLAS', which is not one of .*cublas"),
        ops.use("cuBLAS"),
    ):
        pass
