"""How a pybind11 function's parameters are paired with its reference's. Python stands in for the C++."""

import pytest
import torch

import opsmith as ops
from opsmith._harness.foreign import parameters
from opsmith._harness.foreign.adapting import adapted

TENSOR = "torch.Tensor"


def reference(x, y, alpha=2.0):
    return x - alpha * y


def check(function, types, declaration, examples):
    function.__doc__ = f"run({', '.join(f'arg{i}: {each}' for i, each in enumerate(types))}) -> None\n"
    prototype = parameters.of(function, "run", f'{declaration} {{}}\nm.def("run", &ns::run, "text");')
    function = adapted(function, prototype, reference, examples)
    return ops.check(function, like=reference, examples=examples, explore=False)


def out_first(out, x, y, alpha):
    out.copy_(x - alpha * y)


def out_third(x, y, out, alpha):
    out.copy_(x - alpha * y)


def swapped(out, y, x, alpha):
    out.copy_(x - alpha * y)


@pytest.fixture
def pair():
    return torch.randn(4, 9), torch.randn(4, 9)


@pytest.mark.parametrize(
    ("function", "declaration"),
    [
        (out_first, ""),
        (out_first, "void run(Tensor& out, Tensor& input, Tensor& other, double scale)"),
        (out_third, "void run(const Tensor& a, Tensor const& b, Tensor& c, double scale)"),
        (out_third, "void run(Tensor X, Tensor Y, Tensor Z, float scale = 1)"),
        (
            out_third,
            "void run(Tensor, Tensor, Tensor, float);\nvoid run(Tensor a, Tensor b, Tensor dst, float s)",
        ),
        (swapped, "void run(Tensor z, Tensor y, Tensor x, double alpha)"),
    ],
)
def test_the_output_is_found(function, declaration, pair):
    result = check(function, [TENSOR] * 3 + ["float"], declaration, [pair, (*pair, 0.5)])
    assert result.ok, str(result)


def test_examples_may_hold_the_output(pair):
    result = check(out_first, [TENSOR] * 3 + ["float"], "", [(torch.empty(4, 9), *pair, 0.5)])
    assert result.ok, str(result)


@pytest.mark.parametrize(
    ("types", "declaration", "message"),
    [
        (
            [TENSOR] * 3 + ["float"],
            "void run(Tensor a, Tensor b, Tensor c, float s)",
            "any of a, b, c may be",
        ),
        ([TENSOR] * 3, "", "no parameter for alpha"),
        ([TENSOR] * 3 + ["float", "int"], "", "no value for its parameter 5"),
    ],
)
def test_a_misfit_is_explained(types, declaration, message, pair):
    result = check(out_first, types, declaration, [(*pair, 0.5)])
    assert not result.ok and message in str(result)
