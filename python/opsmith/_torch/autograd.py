"""Recording a call, so that its spec's `backward` gives the gradients."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opsmith._torch import inheritance
from opsmith._torch.library import Registered
from opsmith._torch.signature import Arguments

#: (the result's gradient, the result) -> the gradient before an activation
Slope = Callable[[Tensor, Tensor], Tensor]


class NoGradient(RuntimeError):
    def __init__(self, operator: str, input: str) -> None:
        super().__init__(f"{operator}: {input} requires a gradient, but its backward gives none")
        self.input = input


@dataclass(frozen=True)
class Backward:
    function: Callable[..., Mapping[str, Tensor | None]]
    names: frozenset[str]
    takes_any_option: bool

    def wants(self, name: str, value: object) -> bool:
        """Only the tensors that it names are kept alive for it."""
        return name in self.names or (self.takes_any_option and not isinstance(value, Tensor))


def backward_of(entry: Registered) -> Backward | None:
    spec = entry.spec()
    return _inspect(spec.backward) if spec and spec.backward else None


@functools.lru_cache(maxsize=256)
def _inspect(function: Callable[..., Any]) -> Backward:
    _, *parameters = inspect.signature(function).parameters.values()
    names = frozenset(p.name for p in parameters if p.kind != p.VAR_KEYWORD)
    return Backward(function, names, len(names) < len(parameters))


def record_call(entry: Registered, arguments: Arguments, slope: Slope | None = None) -> Any:
    if (backward := backward_of(entry)) is None:
        name = next(name for name, x in entry.signature.tensors(arguments).items() if x.requires_grad)
        raise ValueError(
            f"{entry.name}: {name} requires a gradient, which would be lost because the operator's spec "
            "names no backward: write one, detach it, or use torch.no_grad()"
        )
    packed = entry.signature.pack(arguments)
    return OpsmithOperator.apply(entry, backward, slope, *packed)  # type: ignore[no-untyped-call]


class OpsmithOperator(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, entry: Registered, backward: Backward, slope: Slope | None, *packed: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = entry.overload(*packed)
        outputs = result if isinstance(result, tuple) else (result,)
        known = entry.signature.unpack(packed) | dict(zip(entry.signature.outputs, outputs, strict=True))
        known.pop("kernel", None)
        kept = {name: value for name, value in known.items() if backward.wants(name, value)}
        ctx.tensor_names = [name for name, value in kept.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*map(kept.pop, ctx.tensor_names), *([result] if slope else []))
        ctx.call = entry, backward, slope, kept
        if inheritance.any_to_bequeath():
            inheritance.bequeath(ctx)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        entry, backward, slope, options = ctx.call
        saved, slots = ctx.saved_tensors, entry.signature.slots
        needs = frozenset(name for name, on in zip(slots, ctx.needs_input_grad[3:], strict=True) if on)
        arguments = options | dict(zip(ctx.tensor_names, saved, strict=False))
        if "needs" in backward.names:
            arguments["needs"] = needs
        grad = slope(grads[0], saved[-1]) if slope else grads if len(grads) > 1 else grads[0]
        found = inheritance.call(functools.partial(backward.function, grad, **arguments))
        if not isinstance(found, Mapping):
            raise TypeError(
                f"{entry.name}: its backward returned {type(found).__name__}, but must return a dict from "
                "inputs' names to their gradients"
            )
        if missing := sorted(name for name in needs if found.get(name) is None):
            raise NoGradient(entry.name, missing[0])
        return None, None, None, *(found[name] if name in needs else None for name in slots)
