"""Lowers ATen's matrix products to the matmul family."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opsmith._ops.common.epilogue import ACTIVATIONS, apply_epilogue
from opsmith._torch.graphs import aten, same
from opsmith._torch.lowering import (
    Declined,
    Emitter,
    Epilogue,
    Fallbacks,
    Form,
    Fusable,
    Lowering,
    allows_tf32,
    inexact_sums,
)
from opsmith._torch.signature import Arguments

_EPILOGUE = ("c", "alpha", "beta", "bias", "activation", "residual")


def _arguments(named: Arguments) -> Arguments:
    """Renames an ATen call's arguments to those of `addmm`, or of `matmul` if it has two operands."""
    options = {name: named[name] for name in ("alpha", "beta", "out_dtype", "out") if name in named}
    operands = [value for name, value in named.items() if name not in options]
    return dict(zip(("c", "a", "b")[-len(operands) :], operands, strict=True)) | options


def _objection(ranks: tuple[int, int], values: Arguments) -> str:
    """Declines the shapes that our operators would broadcast but that PyTorch refuses."""
    a, b = (_arguments(values)[name] for name in "ab")
    fits = (a.dim(), b.dim()) == ranks and (ranks != (3, 3) or a.shape[0] == b.shape[0])
    return "" if fits else "its operands' shapes don't fit"


def _lower(named: Arguments, emit: Emitter, epilogue: Epilogue) -> Any:
    arguments, fused = _arguments(named), dict(epilogue.arguments)
    residual, product = emit.value(fused.get("residual")), epilogue.result
    is_reshaped = residual is not None and not same(residual.shape, product.shape)
    if is_reshaped and same([residual.numel()], [product.numel()]):
        shape = emit.shape_of(arguments["a"])[:-1] + emit.shape_of(arguments["b"])[-1:]
        fused["residual"] = emit(aten.reshape.default, fused["residual"], shape)
    for _, bias in epilogue.by_channel:
        arguments["c"] = emit(aten.reshape.default, bias, [-1])
    ranks = [emit.value(arguments[name]).dim() for name in ("b", "c") if name in arguments]
    if fused and ranks == [3]:
        return emit.operator("addmm", arguments | {"c": fused["residual"]})
    if not fused and not (emit.compiling and ranks == [2, 1] and len(arguments) == 3):
        return emit.operator("addmm" if "c" in arguments else "matmul", arguments)

    def as_weight(right: Any) -> Any:
        return emit(aten.permute.default, right, [1, 0])

    if "up" in fused:
        if allows_tf32(product, "matmul"):
            raise Declined("a gated layer can't use TF32, and its two products can")
        weights = {"gate_weight": as_weight(arguments["b"]), "up_weight": as_weight(fused.pop("up"))}
        return emit.operator("gated_linear", {"x": arguments["a"], **weights, **fused})
    if "c" in arguments:
        fused["bias"] = arguments["c"]
    return emit.operator("linear", {"x": arguments["a"], "weight": as_weight(arguments["b"]), **fused})


def _product(*ranks: int, in_place: bool = False, **fusable: bool) -> Lowering:
    def lower(named: Arguments, emit: Emitter, epilogue: Epilogue) -> Any:
        return _lower(named | {"out": named["self"]} if in_place else named, emit, epilogue)

    def fuses(named: Arguments) -> Fusable:
        is_plain = named.get("alpha", 1) == named.get("beta", 1) == 1 and "out_dtype" not in named
        return Fusable(**fusable) if is_plain else Fusable()

    return Lowering(lower, partial(_objection, (ranks[0], ranks[1])), fuses)


def _lower_scaled(named: Arguments, emit: Emitter, _epilogue: Epilogue) -> Any:
    others: Arguments = {
        name: named[name] for name in ("scale_a", "scale_b", "bias", "out_dtype", "out") if name in named
    }
    return emit.operator("scaled_matmul", {"a": named["self"], "b": named["mat2"], **others})


def _scaled_objection(values: Arguments) -> str:
    if values.get("out_dtype", values["self"].dtype).itemsize == 1 or "scale_result" in values:
        return "its result is fp8, or has a scale"
    return _objection((2, 2), {name: values[name] for name in ("self", "mat2")}) or inexact_sums(values)


def _integer_objection(values: Arguments) -> str:
    return _objection((2, 2), values) if values["self"].dtype == torch.int8 else "its left operand isn't int8"


LOWERINGS = {
    aten._scaled_mm: Lowering(_lower_scaled, _scaled_objection),
    aten._int_mm: Lowering(_lower, _integer_objection, takes_integers=True),
    aten.mm: _product(2, 2, bias=True, activation=True, gate=True, residual=True, saves_sums=True),
    aten.addmm: _product(2, 2, activation=True, residual=True, saves_sums=True),
    aten.bmm: _product(3, 3, residual=True),
    aten.baddbmm: _product(3, 3),
    aten.mv: _product(2, 1),
    aten.addmv: _product(2, 1),
    aten.dot: _product(1, 1),
    aten.addmm_: _product(2, 2, in_place=True),
    aten.baddbmm_: _product(3, 3, in_place=True),
    aten.addmv_: _product(2, 1, in_place=True),
}


def _simpler(name: str, arguments: Arguments) -> Iterator[Form]:
    bare = {key: value for key, value in arguments.items() if key not in _EPILOGUE}
    epilogue = {key: value for key, value in arguments.items() if key in _EPILOGUE}
    if epilogue.get("alpha", 1) != 1 and bare["a"].dtype == torch.float16:
        return  # the product alone may be out of float16's range
    a, b = (bare.pop("x"), bare.pop("weight").t()) if name == "linear" else (bare.pop("a"), bare.pop("b"))
    finish = partial(_finish, **epilogue) if epilogue else None
    layer = {"x": a, "weight": b.t(), **bare} if b.dim() <= 2 else None
    if layer and name == "addmm" and epilogue.get("alpha", 1) == epilogue.get("beta", 1) == 1:
        yield Form("linear", layer | {"bias": epilogue["c"]})
    if layer and (epilogue or name != "linear"):
        yield Form("linear", layer, finish)
    if name != "matmul":
        yield Form("matmul", {"a": a, "b": b, **bare}, finish)


def _finish(
    result: Tensor, c: Tensor | None = None, alpha: complex = 1, beta: complex = 1, **layer: Any
) -> Tensor:
    if alpha != 1:
        result = result.mul_(alpha) if alpha else torch.zeros_like(result)
    if c is not None and beta != 0:
        result.add_(c, alpha=beta)
    return apply_epilogue(result, *map(layer.get, ("bias", "activation", "residual")))


def _unfused_layer(call: Callable[..., Tensor], arguments: Arguments) -> tuple[Tensor, ...]:
    sums = call("linear", arguments | {"activation": None})
    return ACTIVATIONS[arguments.get("activation")](sums), sums


def _unfused_gate(call: Callable[..., Tensor], arguments: Arguments) -> tuple[Tensor, ...]:
    gate, up = (
        call("linear", {"x": arguments["x"], "weight": arguments[name]})
        for name in ("gate_weight", "up_weight")
    )
    return ACTIVATIONS[arguments.get("activation", "silu")](gate).mul_(up), gate, up


FALLBACKS = {
    "matmul": Fallbacks(partial(_simpler, "matmul")),
    "addmm": Fallbacks(partial(_simpler, "addmm")),
    "linear": Fallbacks(partial(_simpler, "linear"), _unfused_layer),
    "gated_linear": Fallbacks(unfused=_unfused_gate),
    "scaled_matmul": Fallbacks(),
}
