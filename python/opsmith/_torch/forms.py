"""Simpler forms of a call, for a kernel that serves one operator alone, or has no epilogue."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from opsmith._epilogue import ACTIVATIONS
from opsmith._torch.products import SCALED_CONV
from opsmith._torch.signature import Arguments

_EPILOGUE = ("c", "alpha", "beta", "bias", "affine", "activation", "residual")


class Form(NamedTuple):
    operator: str
    arguments: Arguments
    finish: Callable[[Tensor], Tensor] | None = None  #: what is still to be done to the result


def forms_of(name: str, arguments: Arguments) -> Iterator[Form]:
    """The call itself comes first."""
    yield Form(name, arguments)
    bare = {key: value for key, value in arguments.items() if key not in _EPILOGUE}
    epilogue = {key: value for key, value in arguments.items() if key in _EPILOGUE}
    if name in ("conv", SCALED_CONV) and epilogue:
        for key in epilogue.keys() & {"bias", "affine"}:
            epilogue[key] = epilogue[key].reshape(*epilogue[key].shape, *[1] * (bare["weight"].dim() - 2))
        yield Form("conv", bare, partial(_finish, **epilogue))
    if name not in ("matmul", "addmm", "linear"):
        return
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
    result: Tensor,
    c: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 1,
    bias: Tensor | None = None,
    affine: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """In place, so that the result keeps its layout."""
    if affine is not None:
        wide = (result + affine[0]) * affine[1] + affine[2]
        return result.copy_(_finish(wide, activation=activation, residual=residual))
    if alpha != 1:
        result = result.mul_(alpha) if alpha else torch.zeros_like(result)
    if c is not None and beta != 0:
        result.add_(c, alpha=beta)
    if bias is not None:
        result.add_(bias)
    result = ACTIVATIONS[activation](result)
    return result if residual is None else result.add_(residual)
