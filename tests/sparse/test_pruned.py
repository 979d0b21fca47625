"""Pruned weights and their layer. tests/test_kernels.py checks each kernel's values."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch.nn import functional

import opsmith as ops
from opsmith._jit.load import binary_of
from opsmith._native import PACKAGE_FOLDER
from opsmith._pruning import routes
from opsmith._specs import run_file
from opsmith.sparse import Attribute, _masks

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* (beta|implicitly disabled)")

MIXED = _masks.blocks(96, 128, 32, 0.75, scatter=0.005)


@pytest.fixture(params=["sparse", "dense"])
def route(request, monkeypatch):
    prefer(monkeypatch, {"sparse": "sparse_linear", "dense": "linear"}[request.param])
    return request.param


def prefer(monkeypatch, *operators):
    """Makes these operators the cheap ones."""
    monkeypatch.setattr(
        routes, "_time_of", lambda operator, _: (1e-6 if operator.name in operators else 1, True)
    )


def layer(device, dtype=torch.float64, mask=MIXED):
    x, weight, bias = (
        torch.randn(s, dtype=dtype, device=device) for s in ((2, 5, mask.shape[1]), mask.shape, len(mask))
    )
    return x, weight, bias, mask.to(device)


def test_a_weight_that_has_been_used_is_copied_and_pickled_with_its_tensor(device, route):
    x, weight, _, mask = layer(device)
    W = ops.sparse.pruned(weight, mask)
    expected = ops.sparse.linear(x, W)
    for other_weight, other in (copy.deepcopy((weight, W)), pickle.loads(pickle.dumps((weight, W)))):
        other_weight.mul_(2)
        torch.testing.assert_close(ops.sparse.linear(x, other), 2 * expected)
    torch.testing.assert_close(ops.sparse.linear(x, W), expected)


def test_values_and_gradients_are_the_masked_layers(device, route):
    *inputs, mask = layer(device)
    x, weight, bias = (each.requires_grad_() for each in inputs)
    W = ops.sparse.pruned(weight, mask)
    ours = ops.sparse.linear(x, W, bias, activation="gelu", residual=x[..., :96])
    theirs = functional.gelu(functional.linear(x, weight * mask, bias)) + x[..., :96]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in (ours, theirs)))
    assert f"{route} (chosen)" in W.plan(x)
    assert ops.explain(ops.sparse.linear, x, W).problem.startswith("linear" if route == "dense" else "sparse")


def test_what_is_pruned_may_hold_anything(device, route):
    x, weight, _, mask = layer(device)
    W = ops.sparse.pruned(weight.masked_fill(~mask, torch.nan), mask)
    torch.testing.assert_close(ops.sparse.linear(x, W), x @ (weight * mask).T)
    assert torch.equal(W.to_dense(), weight * mask)


def test_it_follows_its_weight(device, route):
    x, weight, _, mask = layer(device)
    W = ops.sparse.pruned(weight.requires_grad_(), mask)
    optimiser = torch.optim.SGD([weight], lr=0.1, fused=True)
    for change in (
        lambda: weight.detach().mul_(2),
        lambda: (ops.sparse.linear(x, W).sum().backward(), optimiser.step()),
    ):
        with torch.inference_mode():
            before = ops.sparse.linear(x, W)
        change()
        with torch.no_grad():
            after = ops.sparse.linear(x, W)
            torch.testing.assert_close(after, x @ (weight * mask).T)
        assert not torch.allclose(before, after)


def test_repeated_calls_are_quick_and_still_follow_the_weight(device, route, monkeypatch):
    x, weight, bias, mask = layer(device)
    pruned = ops.sparse.pruned(weight.requires_grad_(), mask)
    with torch.no_grad():
        for _ in range(2):
            ops.sparse.linear(x, pruned, bias)
            with monkeypatch.context() as patch:
                patch.delattr(routes.Router, "run")
                result = ops.sparse.linear(2 * x, pruned, bias)
            torch.testing.assert_close(result, functional.linear(2 * x, weight * mask, bias))
            weight += 1
        ops.sparse.linear(x, pruned, bias)
    assert ops.sparse.linear(x, pruned, bias).requires_grad
    weight.requires_grad_(False)
    ops.sparse.linear(x, pruned, bias)
    assert ops.sparse.linear(x.requires_grad_(), pruned, bias).requires_grad


def test_a_repeated_call_outlives_the_first_of_two_equal_patterns(device, monkeypatch):
    prefer(monkeypatch, "sparse_linear")
    for _ in range(3):
        x, weight, bias, mask = layer(device)
        pruned = ops.sparse.pruned(weight, mask)
        for _ in range(3):
            torch.testing.assert_close(
                ops.sparse.linear(x, pruned, bias), functional.linear(x, weight * mask, bias)
            )


def test_a_frozen_weight_first_used_for_inference_serves_a_backward_pass(route):
    x, weight, _, mask = layer("cpu")
    with torch.inference_mode():
        ops.sparse.linear(x, W := ops.sparse.pruned(weight, mask))
    ops.sparse.linear(x.requires_grad_(), W).sum().backward()
    torch.testing.assert_close(x.grad[0, 0], (weight * mask).sum(0))


def test_autocast_and_out(device, route):
    x, weight, bias, mask = layer(device, torch.float32)
    W, truth = ops.sparse.pruned(weight, mask), functional.linear(x, weight * mask, bias)
    with torch.autocast(device, torch.bfloat16):
        narrow = ops.sparse.linear(x, W, bias)
    assert narrow.dtype == torch.bfloat16 and (narrow - truth).norm() < 0.01 * truth.norm()
    out = torch.empty_like(truth)
    assert ops.sparse.linear(x, W, bias, out=out) is out
    torch.testing.assert_close(out, truth, rtol=1e-4, atol=1e-4)


def test_it_compiles_into_one_graph(device, route):
    x, weight, bias, mask = layer(device)
    W = ops.sparse.pruned(weight.requires_grad_(), mask)
    eager = ops.sparse.linear(x, W, bias, activation="relu")
    torch.compiler.reset()
    traced = torch.compile(
        lambda x: ops.sparse.linear(x, W, bias, activation="relu"), backend="aot_eager", fullgraph=True
    )(x)
    torch.testing.assert_close(traced, eager)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (traced, eager)))


def test_gradcheck_and_opcheck(device):
    x, weight, bias, mask = layer(device, mask=_masks.two_four(3, 8))
    A = ops.sparse.matrix((weight * mask).to_sparse())
    inputs = [each.clone().requires_grad_() for each in (x, A.values, bias)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(
            lambda x, values, b: ops.sparse.linear(x, A.with_values(values), b), inputs, fast_mode=True
        )
    torch.library.opcheck(
        torch.ops.opsmith.sparse_linear.default, (inputs[0], A.indptr, A.indices, 8, *inputs[1:])
    )
    torch.library.opcheck(torch.ops.opsmith.quantize_rows.default, (x[0].float(),))


@pytest.mark.parametrize("options", [{}, {"activation": "relu"}])
@pytest.mark.parametrize("wide_share", [0, 0.05])
def test_int8_parts(device, monkeypatch, wide_share, options):
    x, weight, bias, mask = layer(device, torch.float32)
    wide = torch.rand(mask.shape, device=device) < wide_share
    weight = torch.where(
        wide, 1000 * weight, weight
    )  # which would flatten the others, if they shared a scale
    W = ops.sparse.pruned(weight, Attribute(mask * torch.where(wide, 32, 8)))
    costs = iter([1, 1, *[1e-6] * 3])
    monkeypatch.setattr(routes, "_time_of", lambda *_: (next(costs), True))
    truth = ops.linear(x, weight * mask, bias, **options)
    error = (ops.sparse.linear(x, W, bias, **options) - truth).norm() / (x @ (weight * mask * ~wide).T).norm()
    assert 1e-3 < error < 0.02

    monkeypatch.undo()  # training is never quantised
    trained = ops.sparse.linear(x.requires_grad_(), W, bias, **options)
    assert (trained - truth).norm() < 1e-6 * truth.norm()


def test_tuning_chooses_by_measured_cost(device):
    x, weight, _, mask = layer(device, torch.float32)
    W = ops.sparse.pruned(weight, Attribute.from_mask(mask, bits=8))
    with ops.tuning():
        ops.sparse.linear(x, W)
    lines = [line for line in W.plan(x).splitlines()[1:] if not line.startswith(" ")]
    assert {line.split()[0].strip(":") for line in lines} == {"sparse", "dense", "int8"}
    assert all(line.endswith("measured") for line in lines)
    times = [float(line.partition(": ")[2].split()[0].replace(",", "")) for line in lines]
    assert "(chosen)" in lines[0] and times[0] == min(times)


def notes_of(device, mask, kernel):
    x, weight, _, mask = layer(device, torch.bfloat16, mask)
    return ops.explain(ops.sparse.linear, x, ops.sparse.pruned(weight, mask), kernel=kernel).plan.notes


def test_the_decompositions(device):
    tensor_cores = "cpu" if device == "cpu" else "cute"
    mask = torch.zeros(64, 96, dtype=torch.bool)
    mask[:32, 32:64] = mask[32:, :32] = mask[5, 70] = mask[40, 95] = True
    single, blocks = notes_of(device, mask, f"{tensor_cores}.blocks:height=32,least=64")
    assert single.startswith("2 single entries")
    assert blocks == "2048 entries in 2 blocks of 32x32, packed at each call"
    dense = notes_of(device, mask, f"{device}.dense:drop_columns=1")
    assert dense == ("a dense weight of 64x72 is written at each call",)

    mask = _masks.two_four(16, 32).clone()
    assert notes_of(device, mask, f"{tensor_cores}.two_four") == ("256 entries as 2:4, read where they lie",)
    mask[3, :4] = True
    single, pairs = notes_of(device, mask, f"{tensor_cores}.two_four")
    assert single.startswith("2 single entries") and pairs == "256 entries as 2:4, packed at each call"


def test_numpy_arrays():
    W = ops.sparse.pruned(numpy.arange(6.0).reshape(2, 3), numpy.array([[1, 0, 1], [0, 1, 0]], bool))
    assert (W.shape, W.nnz) == ((2, 3), 3)
    assert ops.sparse.linear(numpy.ones(3), W).tolist() == [2, 4]
    assert str(W).startswith("opsmith.sparse.Pruned(2x3, 3 kept, float64 on cpu)\nsparse (chosen)")


@pytest.mark.parametrize(
    ("weight", "mask", "error", "message"),
    [
        (
            torch.ones(2, 3),
            torch.ones(3, 2),
            ValueError,
            r"mask has shape \[3, 2\], but weight has shape \[2, 3\]",
        ),
        (torch.ones(2, 3), torch.rand(2, 3), TypeError, "mask has dtype float32, but must be bool"),
        (torch.ones(2, 3), None, TypeError, "mask has type NoneType"),
        (torch.ones(6), torch.ones(6), ValueError, "weight has shape .6., but must have two dimensions"),
        (torch.ones(2, 3).int(), torch.ones(2, 3), TypeError, "weight has dtype int32"),
    ],
)
def test_bad_weights_are_named(weight, mask, error, message):
    with pytest.raises(error, match=message):
        ops.sparse.pruned(weight, mask)


def test_bad_inputs_are_named():
    W = ops.sparse.pruned(torch.ones(2, 3), torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"x has shape \[4\], but W has shape \[2,3\]"):
        ops.sparse.linear(torch.ones(4), W)
    with pytest.raises(TypeError, match="x has dtype float16, but W's values are float32"):
        ops.sparse.linear(torch.ones(3).half(), W)
    with pytest.raises(TypeError, match=r"W has type .*Tensor"):
        ops.sparse.linear(torch.ones(3), torch.ones(2, 3))


def test_a_kernel_is_generated_for_one_pattern(device, tmp_path):
    """In another process, since the kernel would stay registered."""
    program = """
import sys, torch, opsmith as ops
from opsmith.spec import Case, sparse, tensor
W = sparse("generated:blocks:rows=150:columns=40:block=1:sparsity=0.9")
case = Case(x=tensor(300, 40), W=W, bias=tensor(150), activation="relu")
given = case.arguments(torch.float32, sys.argv[1])
weight = given.pop("W").to_dense()
pruned = ops.sparse.pruned(weight, weight != 0)
won = pruned.specialize(**given)
(name,) = (name for name in ops.kernels("sparse_linear") if "fixed" in name)
assert won == (name in pruned.plan(**given))
result = ops.check("sparse_linear", kernel=name, device=sys.argv[1], cases=[case])
assert result.ok, result
other = ops.explain(ops.sparse.linear, given["x"], ops.sparse.pruned(weight, weight > 0), kernel=name)
assert "another pattern" in other.declined[name]
"""
    environment = os.environ | {"OPSMITH_CACHE": str(tmp_path / 'a "quoted" cache')}
    done = subprocess.run(
        [sys.executable, "-c", program, device], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr


def test_the_generated_gpu_kernel_keeps_its_sums_in_registers():
    variants = run_file(PACKAGE_FOLDER / "_ops/pruned/variants.py")
    variant = variants.fixed_pattern(_masks.matrix_of(_masks.blocks(128, 64, 1, 0.9)), "cuda")
    binary = binary_of(variant.source, defines={**variant.defines, "KERNEL_NAME": '"cuda.fixed"'})
    (product,) = (kernel for kernel in ops.inspect(binary).kernels if "Multiply" in kernel.name)
    assert product.mix["FFMA"] >= 819
    assert not [finding for finding in product.findings if finding.kind in ("local-array", "register-spill")]


@pytest.mark.parametrize("name", ["magnitude-0.98", "vd-0.9"])
def test_every_kernel_on_real_masks(device, name):
    path = Path(os.environ.get("OPSMITH_DATA", "")) / f"transformer-{name}-ffn1.smtx.gz"
    if not path.exists():
        pytest.skip(f"OPSMITH_DATA has no {path.name}")
    rows, dtypes = (1, ["float32"]) if device == "cpu" else (300, ["float32", "bfloat16"])
    result = ops.check("sparse_linear", device=device, dtypes=dtypes, cases=[f"W={path.name},{rows}"])
    assert result.ok, str(result)


def test_bench_converts_a_peers_weight_outside_the_timing(device):
    x, weight, _, mask = layer(device, torch.float32)
    record = ops.bench(
        ops.sparse.linear, (x, ops.sparse.matrix((weight * mask).to_sparse())), rounds=3, tune=False
    )
    assert record.ok and record.races[0]["torch"].seconds
