"""What the specs don't cover of quantised tensors: their Python API, their errors and their gradients."""

import copy
import dataclasses
import io

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import opsmith as ops

FP8 = torch.float8_e4m3fn


def error_of(result, truth):
    return float((result.double() - truth.double()).norm() / truth.double().norm())


@pytest.mark.parametrize(
    ("dtype", "error", "share"), [("int4", 0.11, 0.29), ("int8", 0.01, 0.52), (FP8, 0.03, 0.52)]
)
def test_a_round_trip_is_close_and_small(device, dtype, error, share):
    weight = torch.nn.Parameter(torch.randn(3, 40, 256, device=device).bfloat16())
    packed = ops.quantize(weight, dtype)
    assert (packed.to_dense().dtype, packed.shape, packed.scales.shape) == (
        weight.dtype,
        (3, 40, 256),
        (3, 40, 2),
    )
    assert error_of(packed.to_dense(), weight.detach()) < error
    assert packed.nbytes < share * weight.nbytes
    assert torch.equal(copy.deepcopy(packed).to("cpu").to_dense(), packed.to_dense().cpu())


@pytest.mark.parametrize("dtype", ["int4", "int8", "float8_e4m3fn"])
def test_what_isnt_finite_spoils_only_its_own_block(device, dtype):
    x = torch.zeros(4, 256, device=device)
    x[1, 3], x[2, 200] = torch.nan, -torch.inf
    blocks = ops.quantize(x, dtype).to_dense().view(8, 128)
    assert blocks.isnan().all(1).nonzero().flatten().tolist() == [2, 5]
    assert not blocks.nan_to_num().any()


def test_it_needs_no_pytorch_tensor():
    x, weight = (
        np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((3, 64), (5, 64))
    )
    packed = ops.quantize(weight, "int8", block=(1, None))
    np.testing.assert_allclose(ops.linear(x, packed), x @ packed.to_dense().T, atol=1e-5)


def test_out_is_written_in_place():
    packed, x = ops.quantize(torch.zeros(8, 128), "int4"), torch.randn(8, 128)
    assert ops.quantize(x, "int4", out=packed) is packed
    assert torch.equal(packed.to_dense(), ops.quantize(x, "int4").to_dense())
    with pytest.raises(ValueError, match="don't fit"):
        ops.quantize(x, "int4", block=(1, 64), out=packed)


@pytest.mark.parametrize(
    ("low", "high", "has_zeros", "dtype"),
    [
        (0, 15, True, "int4"),
        (0, 15, False, "int4"),
        (-8, 7, False, "int4"),
        (-8, 7, True, "int4"),
        (-128, 127, False, "int8"),
        (-128, 127, True, "int8"),
        (0, 255, True, "int8"),
        (0, 255, False, "int8"),
        (0, 100, False, "int8"),
    ],
)
def test_parts_stand_for_their_formula(low, high, has_zeros, dtype):
    integers, scales = torch.randint(low, high + 1, (12, 200)), torch.randn(12, 4).half()
    zeros = torch.randint(low, high + 1, (12, 4)).float() if has_zeros else None
    packed = ops.Quantized.from_parts(integers, scales, zeros, block=(1, 64))
    spread = [
        each.repeat_interleave(64, 1)[:, :200].float()
        for each in (scales, zeros if has_zeros else 0 * scales)
    ]
    assert (packed.dtype, packed.to_dense().dtype) == (dtype, torch.float16)
    assert torch.equal(packed.to_dense(torch.float32), (integers - spread[1]) * spread[0])


@pytest.mark.parametrize(
    ("scales", "block"),
    [((16, 3), (1, 128)), ((16,), (1, 384)), ((), (16, 384)), ((2, 12), (8, 32)), ((16, 4), (1, 96))],
)
def test_the_block_follows_from_the_scales(scales, block):
    assert ops.Quantized.from_parts(np.ones((16, 384), np.int8), np.ones(scales)).block == block


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": torch.ones(4, 2)}, "either 96 or 128 long, so give block="),
        ({"scales": torch.ones(4, 2), "block": (1, 64)}, r"need shape \[4, 3\]"),
        ({"scales": torch.ones(2, 4, 1)}, "one value for each block"),
        ({"zeros": torch.ones(4, 2)}, r"zeros has shape \[4, 2\]"),
        ({"zeros": torch.full((4, 1), 7.5)}, "7.5, but must hold whole numbers"),
        ({"zeros": torch.full((4, 1), 300)}, "zeros go from 300"),
        ({"integers": torch.full((4, 192), 16), "dtype": "int4"}, "16 to 16, which int4 can't hold"),
        ({"integers": torch.full((4, 192), 0x76543210)}, "int8 can't hold"),
        ({"block": (0, 1)}, "each at least 1 or None"),
    ],
)
def test_bad_parts_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        ops.Quantized.from_parts(**{"integers": torch.ones(4, 192), "scales": torch.ones(4, 1)} | changes)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_gradients_reach_the_activations(device, backend):
    torch._dynamo.reset()
    gate, up = (ops.quantize(torch.randn(48, 128, device=device), dtype) for dtype in ("int4", "int8"))
    down = ops.quantize(torch.randn(128, 48, device=device), FP8, block=(1, None))
    x, bias = (torch.randn(*shape, device=device, requires_grad=True) for shape in ((2, 3, 128), (128,)))

    def block(x, gate, up, down):
        return ops.linear(ops.gated_linear(x, gate, up), down, bias, activation="gelu", residual=x)

    ours = (torch.compile(block, backend=backend, fullgraph=True) if backend else block)(x, gate, up, down)
    theirs = (
        F.gelu(F.linear(F.silu(x @ gate.to_dense().T) * (x @ up.to_dense().T), down.to_dense(), bias)) + x
    )
    found, wanted = ([each, *torch.autograd.grad(each.square().sum(), (x, bias))] for each in (ours, theirs))
    assert all(error_of(a.detach(), b.detach()) < 1e-4 for a, b in zip(found, wanted, strict=True))
    assert ops.explain(ops.linear, x.detach(), gate).problem.startswith("_quantized_linear")


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_one_layer_feeds_the_next(device, dtype):
    x, gate, up, down = (
        torch.randn(*shape, device=device).bfloat16()
        for shape in ((2, 40, 64), (256, 64), (256, 64), (256, 256))
    )
    hidden, weight = (
        ops.gated_linear(x, gate, up, quantize=dtype),
        ops.quantize(down, dtype, block=(128, 128)),
    )
    assert error_of(hidden.to_dense(), ops.gated_linear(x, gate, up)) < 0.03
    assert error_of(ops.linear(x, gate, quantize=dtype).to_dense(), x @ gate.T) < 0.03
    arguments = hidden.values, weight.values.T, hidden.scales, weight.scales.T
    truth = hidden.to_dense(torch.float64) @ weight.to_dense(torch.float64).T
    assert error_of(ops.scaled_matmul(*arguments), truth) < 0.003
    assert error_of(ops.scaled_matmul(*arguments, quantize=dtype).to_dense(), truth) < 0.03
    assert error_of(ops.linear(x[0], ops.quantize(up, "int8"), quantize=dtype).to_dense(), x[0] @ up.T) < 0.03


def test_bad_calls_are_named():
    x, codes = torch.randn(4, 256), torch.zeros(4, 256).to(FP8)
    weight = ops.quantize(x, "int4")
    for call, message in [
        (lambda: ops.quantize(x, "int3"), "'int3'.*int4"),
        (lambda: ops.quantize(x[0], "int8"), "at least two dimensions"),
        (lambda: ops.quantize(x, FP8, symmetric=False), "fp8 has no zero point"),
        (lambda: ops.linear(x[:, :250], weight), r"\[4,250\] and the weight has shape \[4,256\]"),
        (lambda: ops.gated_linear(x, weight, x), "both must be"),
        (lambda: ops.linear(x, weight, precision="low"), "precision is 'low'"),
        (lambda: ops.linear(x[:, :250], x, quantize="int8"), r"x has shape \[4,250\]"),
        (lambda: ops.linear(x, x, quantize="int8", out=x), "can't be combined with out"),
        (
            lambda: ops.scaled_matmul(codes, codes.T, x[:, :3], x[:2, :1]),
            r"\[4,3\].*\[4,2\] for blocks of 128",
        ),
        (
            lambda: ops.scaled_matmul(codes, codes.T, x[:, :2], x[:2, :2]),
            r"\[2,2\].*\[2,1\] for blocks of 128",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


LAYERS = {
    "dense": lambda x, w, **given: ops.linear(x, w, w[:, 0], **given),
    "broadcast bias": lambda x, w, **given: ops.linear(x, w, w.sum(1)[None], **given),
    "residual": lambda x, w, **given: ops.linear(x, w, residual=w.sum(1), **given),
    "quantised": lambda x, w, **given: ops.linear(x, ops.quantize(w, "int8"), **given),
    "gated": lambda x, w, **given: ops.gated_linear(x, w, w, activation=None, **given),
    "quantised gated": lambda x, w, **given: ops.gated_linear(x, *[ops.quantize(w, "int8")] * 2, **given),
}


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_every_route_to_a_quantised_result_has_the_same_rules(layer):
    x, weight = torch.randn(2, 3, 64), torch.randn(48, 64)
    assert error_of(layer(x, weight, quantize="int8").to_dense(), layer(x, weight)) < 0.02
    with pytest.raises(ValueError, match="only int8 or fp8"):
        layer(x, weight, quantize="int4")
    with pytest.raises(ValueError, match="no gradient"):
        layer(x.requires_grad_(), weight, quantize="int8")
    with torch.no_grad():
        assert layer(x, weight, quantize=FP8).shape == (2, 3, 48)


def test_a_quantised_result_of_no_terms_is_zeros():
    result = ops.linear(torch.ones(2, 3, 0), torch.ones(5, 0), quantize="int8")
    assert torch.equal(result.to_dense(), torch.zeros(2, 3, 5))


def test_a_gate_has_one_default_whatever_its_weights():
    x, weight = torch.randn(3, 64), ops.quantize(torch.randn(8, 64), "int8")
    dense = ops.gated_linear(x, weight.to_dense(), weight.to_dense(), activation=None)
    assert error_of(ops.gated_linear(x, weight, weight, activation=None), dense) < 1e-5


@pytest.mark.parametrize("dtype", ["int4", "int8"])
def test_the_largest_values_come_back_finite(device, dtype):
    x = torch.tensor([[65504, -65504], [65504, -30000], [-65504, 1000]], dtype=torch.float16, device=device)
    assert error_of(ops.quantize(x, dtype, symmetric=False).to_dense(), x) < 0.07


def test_it_is_saved_and_held_as_the_manual_says():
    packed = ops.quantize(torch.randn(8, 128), "int4")
    torch.save(packed, file := io.BytesIO())
    with torch.serialization.safe_globals([ops.Quantized]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert torch.equal(
        dataclasses.replace(loaded, scales=2 * loaded.scales).to_dense(), 2 * packed.to_dense()
    )


def test_explain_and_bench_take_what_the_functions_take():
    x, weight = torch.randn(4, 128), torch.randn(8, 128)
    for function, given, operator in [
        (ops.linear, {"x": x, "weight": ops.quantize(weight, "int4")}, "_quantized_linear"),
        (ops.linear, {"x": x, "weight": weight, "quantize": FP8}, "_quantizing_matmul"),
        (ops.linear, {"x": x, "weight": weight, "quantize": None}, "linear"),
        (ops.gated_linear, {"x": x, "gate_weight": x, "up_weight": x, "quantize": FP8}, "_quantizing_matmul"),
        (ops.quantize, {"tensor": x, "dtype": torch.int8, "block": (1, None)}, "quantize"),
        (ops.grouped_matmul, {"a": x.T, "b": x, "offsets": torch.tensor([1, 4]).int()}, "_grouped_sums"),
    ]:
        assert ops.explain(function, **given).problem.startswith(f"{operator}(")
        record = ops.bench(function, given, rounds=3, tune=False)
        assert record.ok
        assert record.races[0].name.startswith(f"{operator}(")


@pytest.mark.gpu
@pytest.mark.timing
def test_the_dense_peer_isnt_charged_for_dequantising():
    def peer(operator, shape):
        record = ops.bench(operator, shapes=[shape], dtypes=[torch.bfloat16], tune=False, compile=False)
        return record.races[0]["torch"].seconds

    assert peer("_quantized_linear", "1x4096x4096") < 1.3 * peer("linear", "1x4096x4096")


def test_scales_that_look_transposed_are_refused_unless_the_block_is_given():
    codes, scales = torch.randint(16, (16, 256)), torch.rand(2, 16)
    with pytest.raises(ValueError, match=r"\[2, 16\], which has a column for each row"):
        ops.Quantized.from_parts(codes, scales)
    assert ops.Quantized.from_parts(codes, scales, block=(8, 16)).block == (8, 16)
    assert ops.Quantized.from_parts(codes, scales.T).block == (1, 128)
