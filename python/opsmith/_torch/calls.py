"""From a match to the arguments of our operator."""

import torch
from torch.fx import Node

from opsmith._torch import aten as operators
from opsmith._torch.graphs import Builder, aten, same, value
from opsmith._torch.matching import SCALES, Match
from opsmith._torch.signature import Arguments


def call_for(match: Match, build: Builder) -> tuple[str, Arguments]:
    return (_convolution if match.root.target is aten.convolution.default else _product)(match, build)


def _product(match: Match, build: Builder) -> tuple[str, Arguments]:
    arguments, epilogue = operators.product_arguments(match.named), dict(match.epilogue)
    residual, product = value(epilogue.get("residual")), value(match.root)
    is_whole = residual is not None and same([residual.numel()], [product.numel()])
    if is_whole and not same(residual.shape, product.shape):
        shape = build.shape_of(arguments["a"])[:-1] + build.shape_of(arguments["b"])[-1:]
        epilogue["residual"] = build(aten.reshape.default, epilogue["residual"], shape)
    for _, bias in match.by_channel:
        arguments["c"] = build(aten.reshape.default, bias, [-1])
    if match.root.target is aten.bmm.default and epilogue:
        return "addmm", arguments | {"c": epilogue["residual"]}
    is_layer = value(arguments["b"]).dim() == 2 and "c" in arguments and value(arguments["c"]).dim() == 1
    if not epilogue and not (is_layer and len(arguments) == 3):
        return "addmm" if "c" in arguments else "matmul", arguments

    def as_weight(right: Node) -> Node:
        return build(aten.permute.default, right, [1, 0])

    if "up" in epilogue:
        weights = {"gate_weight": as_weight(arguments["b"]), "up_weight": as_weight(epilogue.pop("up"))}
        return "gated_linear", {"x": arguments["a"], **weights, **epilogue}
    if "c" in arguments:
        epilogue["bias"] = arguments["c"]
    return "linear", {"x": arguments["a"], "weight": as_weight(arguments["b"]), **epilogue}


def _convolution(match: Match, build: Builder) -> tuple[str, Arguments]:
    named = match.named
    weight, bias = named["weight"], named.get("bias")
    if match.by_channel:
        weight, bias = _folded(weight, bias, match, build)
    arguments = {"x": named["input"], "weight": weight, **operators.window(named), **match.epilogue}
    return "conv", arguments | ({} if bias is None else {"bias": bias})


def _folded(weight: Node, bias: Node | None, match: Match, build: Builder) -> tuple[Node, Node | None]:
    """A weight and a bias that do the steps by channel too. Each is rounded once."""
    dtype = value(weight).dtype
    wide = torch.promote_types(dtype, torch.float32)
    scale, shift = None, bias and build.cast(bias, wide)
    for target, operand in match.by_channel:
        vector = build.cast(build(aten.reshape.default, operand, [-1]), wide)
        if target in SCALES:
            start = vector if target is aten.mul.Tensor or scale else build(aten.reciprocal.default, vector)
            scale = build(target, scale, vector) if scale else start
            shift = shift and build(target, shift, vector)
        elif shift:
            shift = build(target, shift, vector)
        else:
            shift = vector if target is aten.add.Tensor else build(aten.neg.default, vector)
    if scale:
        by_filter = build(aten.reshape.default, scale, [-1] + [1] * (value(weight).dim() - 1))
        weight = build.cast(build(aten.mul.Tensor, weight, by_filter), dtype)
    return weight, shift and build.cast(shift, dtype)
