"""The checker on right and wrong gradients."""

import pytest
import torch

import opsmith as ops


def test_a_specs_backward_is_checked(powers, powers_folder):
    result = ops.check(powers, device="cpu")
    assert result.ok, str(result)
    assert result.summaries[0].gradients_checked == 2

    spec = (powers_folder / "spec.py").read_text()
    (powers_folder / "spec.py").write_text(spec.replace("3 * scale**3", "3 * scale**2"))
    (failure,) = ops.check(powers, device="cpu").failures
    assert (failure.kind, failure.found_in, failure.case) == (
        "wrong-gradient",
        "x=300,scale=0.5",
        "x=1,scale=0.5",
    )
    assert "of the gradient of x" in failure.message

    (powers_folder / "spec.py").write_text(spec.replace('{"x"', '{"y"'))
    (failure,) = ops.check(powers, device="cpu").failures
    assert "x requires a gradient, but its backward gives none" in failure.message


def product_with(backward):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return lambda a, b: Product.apply(a, b)


BACKWARDS = {
    "right": lambda grad, a, b: (grad @ b.T, a.T @ grad),
    "transposed": lambda grad, a, b: (grad @ b, a.T @ grad),
    "last row dropped": lambda grad, a, b: (grad @ b.T, a[:-1].T @ grad[:-1]),
    "forgotten": lambda grad, a, b: (grad @ b.T, None),
    "half precision": lambda grad, a, b: (grad.half().to(b) @ b.T, a.T @ grad),
    "not a number": lambda grad, a, b: (grad @ b.T * torch.nan, a.T @ grad),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", BACKWARDS)
def test_a_functions_own_backward_is_checked(device, name, dtype):
    function = product_with(BACKWARDS[name])
    result = ops.check(function, like="matmul", device=device, dtypes=[dtype], cases=["33x20,20x20"])
    harmless = name == "right" or (name, dtype) == ("half precision", "bfloat16")
    assert [failure.kind for failure in result.failures] == ([] if harmless else ["wrong-gradient"])


def test_a_function_that_is_only_a_forward_pass_is_left_at_that():
    result = ops.check(lambda a, b: a.detach() @ b, like="matmul", device="cpu", cases=["5x4,4x3"])
    assert result.ok
    assert not any(summary.gradients_checked for summary in result.summaries)
