"""Seeded random shapes, strides, dtypes and options, put through the checker on every kernel that takes them.

OPSMITH_SEEDS=20 runs that many seeds.
"""

import os

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from opsmith._ops.attention.cases import backward_of
from opsmith._ops.bitmap.spec import parts as bitmap_parts
from opsmith._ops.common.epilogue import ACTIVATIONS
from opsmith._ops.common.patterns import drawn, listed
from opsmith._ops.edges.spec import graph as edge_graph
from opsmith._ops.moe.spec import layer as experts_layer
from opsmith._ops.quantized.cases import parts
from opsmith._runtime.native import core
from opsmith._spec.discovery import spec_of
from opsmith.spec import Case, sparse, tensor
from opsmith.testing import assert_correct

EXAMPLES = {"cpu": 25, "cuda": 60}
# Around the widths of vectors and tiles.
SIZES = {"cpu": (0, 1, 2, 3, 8, 15, 16, 17), "cuda": (0, 1, 3, 8, 16, 17, 40, 64, 127, 128, 136, 264, 520)}


class Dice:
    def __init__(self, draw, operator, device):
        self._draw, self.device = draw, device
        self.dtype = self.pick(*spec_of(operator).dtypes)
        # The fastest kernels take only plain layouts, which would be rare if each tensor were drawn alone.
        self._awkward = self.pick(False, True)

    def pick(self, *choices):
        return self._draw(st.sampled_from(choices))

    def number(self, low, high):
        return self._draw(st.integers(low, high))

    def sizes(self, count):
        return [self.pick(*SIZES[self.device]) for _ in range(count)]

    def batch(self):
        return [self.number(1, 3) for _ in range(self.pick(0, 0, 1, 2))]

    def broadcasting_to(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.number(0, len(shape)) :]]

    def operand(self, *shape, dtype=None):
        x = tensor(*shape, dtype=dtype)
        x = self.pick(x, x.channels_last(), x.channels_last() if len(shape) > 3 else x.transposed())
        if not self._awkward or not shape:
            return x
        x = self.pick(x, x.sliced(), x.sliced(2), x.padded(), x.transposed(), x.broadcast(0), x.broadcast(-1))
        return x.offset(self.pick(0, 0, 1, 4))

    def matrix(self, rows, columns):
        kind = self.pick("ragged", "messy", "blocks", "two_four")
        sizes = f"rows={rows}:columns={columns}"
        if kind == "two_four":
            return sparse(f"generated:two_four:{sizes}")
        if kind == "blocks":
            block, sparsity, scatter = self.pick(1, 4, 16, 32, 64), self.pick(0.5, 0.9, 0), self.pick(0, 0.01)
            return sparse(f"generated:blocks:{sizes}:block={block}:sparsity={sparsity}:scatter={scatter}")
        cycle = [self.number(0, columns) for _ in range(5)]
        entries = drawn(columns, [cycle[row % 5] for row in range(rows)], repeats=kind == "messy")
        return listed(f"{kind}:{sizes}", columns, entries, lambda values: self.operand(*values.shape))

    def precision(self):
        lower = {torch.float32: "tf32", torch.float16: "fp16"}.get(self.dtype)
        return self.pick(None, None, lower)

    def epilogue(self, channels, shape):
        if not self.dtype.is_floating_point:
            return {}
        return {
            "bias": self.pick(None, self.operand(channels)),
            "activation": self.pick(None, *ACTIVATIONS),
            "residual": self.pick(
                None, None, self.operand(*shape), self.operand(*self.broadcasting_to(shape))
            ),
        }


def layer_case(dice, operator):
    (m, k, n), batch = dice.sizes(3), dice.batch()
    x = dice.operand(*batch, m, k)
    if "gated" in operator:
        weights = {name: dice.operand(n, k) for name in ("gate_weight", "up_weight")}
        saves = dice.pick(None, True)
        return Case(x=x, **weights, activation=dice.pick(*ACTIVATIONS), sums=saves, up_sums=saves)
    case = Case(x=x, precision=dice.precision(), **dice.epilogue(n, [*batch, m, n]))
    if operator == "sparse_linear":
        return case.replace(W=dice.matrix(n, k))
    case = case.replace(weight=dice.operand(n, k))
    if operator == "masked_linear":
        return case.replace(W=dice.matrix(n, k))
    saving = case.replace(residual=None, sums=True) if dice.dtype.is_floating_point else case
    return dice.pick(case, case, saving)


def scales_for(dice, m, k, n, *groups):
    down, across = -(-k // 128), -(-n // 128)
    of_b = dice.pick((), (*groups, 1, n), (*groups, down, across), (*groups, down, n))
    shapes = {"scale_a": dice.pick((), (m, 1), (m, down)), "scale_b": of_b}
    return {name: dice.operand(*shape, dtype="float32") for name, shape in shapes.items()}


def product_case(dice, operator):
    (m, k, n), batch = dice.sizes(3), dice.batch()
    a, b = dice.operand(*batch, m, k), dice.operand(*dice.broadcasting_to(batch), k, n)
    if operator == "scaled_matmul":
        return Case(a=a, b=b, **scales_for(dice, m, k, n))
    case = Case(a=a, b=b, precision=dice.precision())
    if operator == "addmm":
        c = dice.operand(*dice.broadcasting_to([*batch, m, n]))
        return case.replace(c=c, alpha=dice.pick(1, 0, 2), beta=dice.pick(1, 0, 3))
    return case


def ends_within(dice, groups, size):
    ends = [dice.number(-1, size + 1) for _ in range(groups)]
    return tensor(groups).filled(torch.tensor(dice.pick(sorted, sorted, list)(ends), dtype=torch.int32))


def grouped_case(dice, operator):
    (m, k, n), groups = dice.sizes(3), dice.number(0, 40)
    by_rows = operator != "_grouped_sums"
    b = dice.operand(groups, k, n) if by_rows else dice.operand(k, n)
    case = Case(a=dice.operand(m, k), b=b, offsets=ends_within(dice, groups, m if by_rows else k))
    if "gated" in operator:
        rows = tensor(m, dtype="int32").indices_into(tokens := dice.number(1, 20))
        return case.replace(a=dice.operand(tokens, k), rows=rows, up=dice.operand(groups, k, n))
    return case.replace(**scales_for(dice, m, k, n, groups)) if dice.dtype.itemsize == 1 else case


def quantized_parts(dice, *shape):
    format = dice.pick("int4", "int4", "int8", "float8_e4m3fn")
    block = dice.pick(1, 1, 0, 8, 128), dice.pick(128, 128, 64, 32, 0, 24)
    return parts(shape, format, block, zeros=dice.pick(False, format.startswith("int")))


def quantized_case(dice, operator):
    (m, k, n), batch = dice.sizes(3), dice.batch()
    if operator == "_dequantize":
        return Case(**quantized_parts(dice, *batch, n, k), out_dtype=dice.pick(None, torch.bfloat16))
    if operator == "quantize":
        weight = quantized_parts(dice, m, k)
        format = dice.pick("int4", "int8", "float8_e4m3fn", "float8_e5m2")
        symmetric = dice.pick(True, format.startswith("float"))
        return Case(x=dice.operand(*batch, m, k), format=format, block=weight["block"], symmetric=symmetric)
    if operator == "_quantizing_matmul":
        case = Case(a=dice.operand(m, k), b=dice.operand(k, n), format=dice.pick("int8", "float8_e4m3fn"))
        return dice.pick(
            case, case.replace(bias=dice.operand(n)), case.replace(up=dice.operand(k, n), activation="silu")
        )
    if groups := dice.pick(0, 0, 1, 7):
        return Case(
            x=dice.operand(m, k), **quantized_parts(dice, groups, n, k), offsets=ends_within(dice, groups, m)
        )
    return Case(
        x=dice.operand(*batch, m, k), **quantized_parts(dice, n, k), **dice.epilogue(n, [*batch, m, n])
    )


def experts_case(dice, _operator):
    experts = dice.number(0, 9)
    case = experts_layer(*dice.sizes(3), experts, dice.number(0, 5))
    ids = dice.operand(*case.given["expert_ids"].shape, dtype=dice.pick("int32", "int64"))
    return case.replace(
        x=dice.operand(*case.given["x"].shape), expert_ids=ids.filled("small_integers", low=-1, high=experts)
    )


def conv_case(dice, operator):
    kind = dice.pick("general", "general", "depthwise", "stem", "patches")
    axes = 2 if kind in ("depthwise", "stem") else dice.number(1, 3)

    def per_axis(low, high):
        return tuple(dice.number(low, high) for _ in range(axes))

    groups, channels, filters = 1, dice.pick(1, 3, 8, 16), dice.pick(1, 5, 8, 24)
    taps, stride, padding, dilation = per_axis(1, 3), per_axis(1, 3), per_axis(0, 3), (1,) * axes
    if kind == "general":
        groups, dilation = dice.pick(1, 1, 2, 3), per_axis(1, 2)
    elif kind == "depthwise":
        groups, channels, filters = dice.pick(8, 9, 16, 40), 1, 1
        taps, stride = (dice.number(3, 7),) * 2, (dice.number(1, 2),) * 2
    elif kind == "stem":
        channels, filters, taps = dice.number(1, 4), dice.pick(8, 24, 72), per_axis(2, 7)
    else:
        stride, padding = taps, (0,) * axes

    room = per_axis(0, 40 if dice.device == "cuda" and axes < 3 else 4)
    reach = [gap * (count - 1) + 1 - 2 * pad for gap, count, pad in zip(dilation, taps, padding, strict=True)]
    image = [max(least, 1) + more for least, more in zip(reach, room, strict=True)]
    result = [(size - least) // step + 1 for size, least, step in zip(image, reach, stride, strict=True)]
    batch = dice.pick([2], [1], [3], [])
    x, y = (*batch, groups * channels, *image), (*batch, groups * filters, *result)
    weight = (groups * filters, channels, *taps)
    window = Case(
        stride=stride, padding=padding, dilation=dilation, groups=groups, precision=dice.precision()
    )
    if operator == "conv_grad_input":
        return window.replace(input_shape=x, weight=dice.operand(*weight), grad_output=dice.operand(*y))
    if operator == "conv_grad_weight":
        return window.replace(x=dice.operand(*x), weight_shape=weight, grad_output=dice.operand(*y))
    if operator == "conv_transpose":
        extra = [(size - least) % step for size, least, step in zip(image, reach, stride, strict=True)]
        given = {"x": dice.operand(*y), "weight": dice.operand(*weight), "output_padding": tuple(extra)}
        return window.replace(**given, **dice.epilogue(groups * channels, x))
    case = window.replace(x=dice.operand(*x), weight=dice.operand(*weight), **dice.epilogue(weight[0], y))
    if operator == "_scaled_conv":
        wide = torch.promote_types(dice.dtype, torch.float32)
        return case.replace(bias=None, affine=tensor(3, weight[0], dtype=wide))
    return case


def graph_case(dice, operator):
    rows, columns, width = dice.sizes(3)
    case = Case(A=dice.matrix(rows, columns))
    if operator == "spmm":
        return case.replace(x=dice.operand(columns, width), reduce=dice.pick("sum", "mean", "max", "min"))
    if operator == "sddmm":
        return case.replace(x=dice.operand(rows, width), y=dice.operand(width, columns))
    return case


def attention_case(dice, operator):
    queries, keys, width = dice.sizes(3)
    batch, heads, group = dice.number(1, 2), dice.number(1, 3), dice.pick(1, 1, 2)
    mask = dice.pick(None, tensor(queries, keys, dtype=torch.bool), tensor(batch, 1, 1, keys))
    case = Case(
        q=dice.operand(batch, heads * group, queries, width),
        k=dice.operand(batch, heads, keys, width),
        v=dice.operand(batch, heads, keys, dice.pick(width, width, *dice.sizes(1))),
        scale=dice.pick(None, None, 0.0, -0.25),
        causal=dice.pick(False, True),
    ).replace(
        mask=dice.matrix(queries, keys) if "sparse" in operator else mask,
        window=dice.pick(None, (dice.number(0, 40), dice.number(-1, 9))),
        lengths=dice.pick(None, tensor(batch, dtype=torch.int32)),
    )
    return backward_of(case) if "backward" in operator else case


def transposed_case(dice, name, shape_of_x):
    rows, columns, n = dice.sizes(3)
    return Case(**{name: dice.matrix(rows, columns)}, x=dice.operand(*shape_of_x(rows, n)))


LAYERS = (
    "linear",
    "gated_linear",
    "sparse_linear",
    "masked_linear",
)


def bitmap_case(dice, operator):
    m, n, k = dice.sizes(3)
    parts = bitmap_parts(n, k, dice.pick(0.05, 0.3, 0.6, 1))
    if operator == "_expand_bitmap":
        return Case(**parts).replace(fullest=None)
    bias, residual = dice.pick(None, tensor(n)), dice.pick(None, dice.operand(m, n))
    return Case(
        x=dice.operand(m, k), **parts, bias=bias, activation=dice.pick(*ACTIVATIONS), residual=residual
    )


def edges_case(dice, _operator):
    nodes, rows, edges, width = dice.sizes(4)
    case = edge_graph(nodes, min(edges, 16 * nodes * rows), width, rows, dice.pick("int32", "int64"))
    return case.replace(x=dice.operand(nodes, width), mean_by=dice.pick("none", "source", "target"))


MAKERS = {
    "_aggregate": edges_case,
    **dict.fromkeys(("_expand_bitmap", "_bitmap_linear"), bitmap_case),
    **dict.fromkeys(("matmul", "addmm", "scaled_matmul"), product_case),
    **dict.fromkeys(("grouped_matmul", "_grouped_sums", "_gated_grouped_matmul"), grouped_case),
    **dict.fromkeys(("quantize", "_dequantize", "_quantized_linear", "_quantizing_matmul"), quantized_case),
    "moe": experts_case,
    **dict.fromkeys(LAYERS, layer_case),
    **dict.fromkeys(("conv", "_scaled_conv", "conv_grad_input", "conv_grad_weight"), conv_case),
    "conv_transpose": conv_case,
    **dict.fromkeys(("spmm", "sddmm", "sparse_softmax"), graph_case),
    "_spmm_transposed": lambda dice, _operator: transposed_case(dice, "A", lambda rows, n: (rows, n)),
    "_sparse_linear_transposed": lambda dice, _operator: transposed_case(
        dice, "W", lambda rows, n: (n, rows)
    ),
    **dict.fromkeys(("attention", "sparse_attention"), attention_case),
    **dict.fromkeys(("_attention_backward", "_sparse_attention_backward"), attention_case),
    "quantize_rows": lambda dice, _operator: Case(x=dice.operand(*dice.sizes(2))),
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPSMITH_SEEDS", "1"))))
@pytest.mark.parametrize("operator", [each.name for each in core.operators() if not each.source])
def test_random_calls(operator, device, seed):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=EXAMPLES[device],
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],  # the checker shrinks what fails
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    @hypothesis.given(st.data())
    def passes(data):
        dice = Dice(data.draw, operator, device)
        case = MAKERS[operator](dice, operator)
        assert_correct(operator, device=device, dtypes=[dice.dtype], cases=[case], seed=seed, explore=False)

    passes()
