"""The registered operators: their schemas, fake tensors and gradients."""

import pytest
import torch

import opsmith as ops
from opsmith._spec.discovery import call_with, spec_of
from opsmith._torch.library import registered

ACTIVATIONS = ["relu", "gelu", "gelu_tanh", "silu", "sigmoid"]
IMAGES = {"x": (2, 4, 5, 6), "weight": (6, 2, 3, 2)}
WINDOW = {"stride": [2, 1], "padding": 1, "groups": 2}
# A tuple is a tensor's shape.
CALLS = [
    *(
        ("matmul", {"a": a, "b": b})
        for a, b in [
            ((3, 4), (4, 2)),
            ((4,), (4,)),
            ((4,), (2, 4, 3)),
            ((2, 3, 4), (4,)),
            ((2, 3, 4), (4, 5)),
            ((2, 1, 3, 4), (3, 4, 2)),
            ((3, 0), (0, 2)),
        ]
    ),
    ("addmm", {"c": (2,), "a": (2, 3, 4), "b": (4, 2), "alpha": 0.5, "beta": -2}),
    ("addmm", {"c": (3, 2), "a": (3, 4), "b": (4, 2), "beta": 0}),
    ("linear", {"x": (2, 3, 4), "weight": (5, 4), "bias": (5,), "residual": (3, 5)}),
    ("linear", {"x": (3, 4), "weight": (4,)}),
    *(("linear", {"x": (3, 4), "weight": (5, 4), "bias": (5,), "activation": name}) for name in ACTIVATIONS),
    ("linear", {"x": (3, 4), "weight": (5, 4), "activation": "relu", "residual": (3, 5)}),
    ("gated_linear", {"x": (2, 3, 4), "gate_weight": (5, 4), "up_weight": (5, 4)}),
    ("conv", {**IMAGES, "bias": (6,), **WINDOW, "activation": "relu"}),
    ("conv", {**IMAGES, "groups": 2, "padding": "same", "activation": "silu", "residual": (6, 1, 1)}),
    ("conv", {"x": (2, 7), "weight": (3, 2, 2), "bias": (3,), "dilation": 2}),
    (
        "conv_grad_input",
        {"input_shape": [2, 4, 5, 6], "weight": (6, 2, 3, 2), "grad_output": (2, 6, 3, 7), **WINDOW},
    ),
    (
        "conv_grad_weight",
        {"x": (2, 4, 5, 6), "weight_shape": [6, 2, 3, 2], "grad_output": (2, 6, 3, 7), **WINDOW},
    ),
]
each_call = pytest.mark.parametrize(("name", "given"), CALLS, ids=[name for name, _ in CALLS])


def make(given, device, dtype=torch.float64):
    return {
        name: torch.randn(x, dtype=dtype, device=device, requires_grad=True) if isinstance(x, tuple) else x
        for name, x in given.items()
    }


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def scaled_arguments(device):
    a, b = (torch.randint(-3, 4, shape, dtype=torch.int8, device=device) for shape in ((3, 16), (16, 5)))
    floats = make({"scale_a": (3,), "scale_b": (1, 5), "bias": (5,)}, device, torch.float32)
    return {"a": a, "b": b, **floats, "out_dtype": torch.float32}


@each_call
def test_gradcheck(device, name, given):
    arguments = make(given, device)
    tensors = tensors_of(arguments)

    def function(*values):
        return getattr(ops, name)(**arguments | dict(zip(tensors, values, strict=True)))

    torch.testing.assert_close(function(*tensors.values()), call_with(spec_of(name).reference, arguments))
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(function, list(tensors.values()), **options)
    assert torch.autograd.gradgradcheck(function, list(tensors.values()), **options)


@pytest.mark.parametrize(("name", "given"), [CALLS[i] for i in (2, 5, 7, 9)])
def test_complex_gradcheck(device, name, given):
    arguments = make(given, device, torch.complex128) | ({"alpha": 1 + 2j} if name == "addmm" else {})
    tensors = tensors_of(arguments)
    assert torch.autograd.gradcheck(
        lambda *values: getattr(ops, name)(**arguments | dict(zip(tensors, values, strict=True))),
        list(tensors.values()),
        fast_mode=True,
    )


@pytest.mark.parametrize(("name", "given"), [CALLS[i] for i in (4, 7, 11, 16, 17, 18, 19, 21, 22)])
def test_opcheck(device, name, given):
    entry = registered(name)
    assert entry.overload is getattr(torch.ops.opsmith, name).default
    torch.library.opcheck(entry.overload, entry.signature.pack(make(given, device)))


def test_scaled_matmul_has_gradients_for_its_scales_and_bias(device):
    arguments = scaled_arguments(device)
    wanted = [arguments[name] for name in ("scale_a", "scale_b", "bias")]
    grad = torch.randn(3, 5, device=device)
    ours = torch.autograd.grad(ops.scaled_matmul(**arguments), wanted, grad)
    theirs = torch.autograd.grad(spec_of("scaled_matmul").reference(**arguments), wanted, grad)
    torch.testing.assert_close(ours, theirs)
    entry = registered("scaled_matmul")
    torch.library.opcheck(entry.overload, entry.signature.pack(arguments))

    a = torch.ones(3, 16, device=device).to(torch.float8_e4m3fn).requires_grad_()
    result = ops.scaled_matmul(**arguments | {"a": a, "b": arguments["b"].to(a.dtype)})
    with pytest.raises(RuntimeError, match="a requires a gradient, but its backward gives none"):
        result.sum().backward()


def test_a_wider_result_has_gradients_of_the_inputs_dtype(device):
    a, b = make({"a": (3, 8), "b": (8, 2)}, device, torch.bfloat16).values()
    ops.matmul(a, b, out_dtype="float32").sum().backward()
    torch.testing.assert_close(a.grad, b.float().sum(1).expand(3, 8).bfloat16())


def test_a_weights_gradient_has_its_layout_and_a_plain_result_may_be_changed_in_place():
    x, weight = make({"x": (2, 3, 4), "weight": (5, 4)}, "cpu").values()
    (grad,) = torch.autograd.grad(ops.linear(x, weight).relu_().sum(), weight)
    assert grad.stride() == weight.stride()
    torch.testing.assert_close(grad, torch.autograd.grad((x @ weight.T).relu().sum(), weight)[0])


def test_gradients_for_each_sample_by_torch_func():
    def per_sample(layer):
        gradient = torch.func.grad(lambda weight, x: layer(x, weight).square().sum())
        return torch.vmap(gradient, in_dims=(None, 0))(weight, samples)

    weight, samples = torch.randn(5, 4), torch.randn(3, 2, 4)
    ours = per_sample(lambda x, weight: ops.linear(x, weight, activation="relu"))
    torch.testing.assert_close(ours, per_sample(lambda x, weight: (x @ weight.T).relu()))
    around_vmap = torch.func.grad(lambda x: torch.vmap(ops.matmul, in_dims=(0, None))(x, weight.T).sum())
    torch.testing.assert_close(around_vmap(samples), weight.sum(0).expand_as(samples))


def test_a_users_operator(powers):
    x = torch.randn(5, 7, requires_grad=True)
    square, cube = powers(x, scale=2)
    torch.testing.assert_close(torch.autograd.grad((square + cube).sum(), x)[0], 8 * x + 24 * x * x)
    torch.library.opcheck(torch.ops.opsmith.powers.default, (x, 0.5))


def test_a_gradient_is_never_lost_silently(powers, powers_folder):
    x, plain = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2)
    for why, call in [
        ("written to a given tensor", lambda: ops.matmul(x, plain, out=torch.empty(2, 2))),
        ("written to a given tensor", lambda: ops.matmul(plain, plain, out=x * 1)),
        ("aren't PyTorch's", lambda: ops.matmul(plain.numpy(), x)),
        ("read as a plain number", lambda: ops.addmm(plain, plain, plain, alpha=x[0, 0])),
    ]:
        with pytest.raises(ValueError, match=f"requires a gradient, which would be lost because .*{why}"):
            call()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ops.matmul(torch.autograd.forward_ad.make_dual(plain, plain), plain)

    spec = (powers_folder / "spec.py").read_text()
    (powers_folder / "spec.py").write_text(spec.replace("backward=backward,", ""))
    with pytest.raises(ValueError, match=r"powers: x requires a gradient.* names no backward"):
        powers(x)
    (powers_folder / "spec.py").write_text(
        spec.replace("backward=backward", "backward=lambda grads: grads[0]")
    )
    with pytest.raises(TypeError, match="must return a dict"):
        powers(x)[0].sum().backward()


def test_a_gated_layer_that_names_its_kernel_stays_one_call(device):
    """`linear` needn't have a kernel of that name."""
    kernel = "cpu" if device == "cpu" else "cuda.two_passes"
    shapes = (2, 3, 4), (5, 4), (5, 4)
    inputs = [torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def layer(*inputs):
        return ops.gated_linear(*inputs, activation="gelu", kernel=kernel)

    assert layer(*inputs).grad_fn.call.entry.name == "gated_linear"
    assert torch.autograd.gradcheck(layer, inputs)
    assert torch.autograd.gradgradcheck(layer, inputs)
