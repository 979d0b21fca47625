"""From a match to the arguments of our operator."""

import torch
from torch.fx import Node

from opsmith._torch import aten as operators
from opsmith._torch.graphs import Builder, aten, same, value
from opsmith._torch.matching import Match
from opsmith._torch.products import SCALED_CONV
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
    named, bias = match.named, match.named.get("bias")
    arguments = {"x": named["input"], "weight": named["weight"], **operators.window(named), **match.epilogue}
    steps = [(target, value(operand).dtype) for target, operand in match.by_channel]
    if bias is None and steps == [(aten.add.Tensor, value(match.root).dtype)]:
        bias = build(aten.reshape.default, match.by_channel[0][1], [-1])
    elif steps:
        return SCALED_CONV, arguments | {"affine": _affine(bias, match, build)}
    return "conv", arguments | ({} if bias is None else {"bias": bias})


def _affine(bias: Node | None, match: Match, build: Builder) -> Node:
    """The rows of `(sums + bias) * scale + shift`, in the accumulator's dtype."""
    root = value(match.root)
    wide = torch.promote_types(root.dtype, torch.float32)

    def row(operand: Node) -> Node:
        return build.cast(build(aten.reshape.default, operand, [1, -1]), wide)

    bias, scale, shift = bias and row(bias), None, None
    for place, (target, operand) in enumerate(match.by_channel):
        vector = build(aten.neg.default, row(operand)) if target is aten.sub.Tensor else row(operand)
        if target is aten.mul.Tensor:
            scale = build(aten.mul.Tensor, scale, vector) if scale else vector
        elif place == len(match.by_channel) - 1:
            shift = vector
        else:
            bias = build(aten.add.Tensor, bias, vector) if bias else vector
    shape = build.shape_of(match.named["weight"])[:1]

    def filled(number: float) -> Node:
        return build(aten.full.default, [1, *shape], number, dtype=wide, device=root.device)

    # Adding -0.0 changes nothing, not even the sign of a zero.
    return build(aten.cat.default, [bias or filled(-0.0), scale or filled(1), shift or filled(-0.0)])
