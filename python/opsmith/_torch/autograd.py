"""Recording a call, so that its spec's `backward` gives the gradients."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from opsmith._torch import inheritance
from opsmith._torch.levels import Function, apply, below
from opsmith._torch.library import Registered
from opsmith._torch.signature import Arguments

#: (the result's gradient, the result) -> the gradient before an activation
Slope = Callable[[Tensor, Tensor], Tensor]
#: One of the methods by which a Registered makes a call
Run = Callable[[Registered, Arguments], Any]


class NoGradient(RuntimeError):
    def __init__(self, operator: str, input: str) -> None:
        super().__init__(f"{operator}: {input} requires a gradient, but its backward gives none")
        self.input = input


@dataclass(frozen=True)
class Backward:
    function: Callable[..., Mapping[str, Tensor | None]]
    names: frozenset[str]
    takes_any_option: bool

    def takes_option(self, name: str) -> bool:
        return name != "kernel" and (self.takes_any_option or name in self.names)


def backward_of(entry: Registered) -> Backward | None:
    spec = entry.spec()
    return _inspect(spec.backward) if spec and spec.backward else None


@functools.lru_cache(maxsize=256)
def _inspect(function: Callable[..., Any]) -> Backward:
    _, *parameters = inspect.signature(function).parameters.values()
    names = frozenset(p.name for p in parameters if p.kind != p.VAR_KEYWORD)
    return Backward(function, names, len(names) < len(parameters))


def record_call(entry: Registered, arguments: Arguments, run: Run, slope: Slope | None = None) -> Any:
    tensors = entry.signature.tensors(arguments)
    if (backward := backward_of(entry)) is None:
        name = next(name for name, tensor in tensors.items() if tensor.requires_grad)
        raise ValueError(
            f"{entry.name}: {name} requires a gradient, which would be lost because the operator's spec "
            "names no backward: write one, detach it, or use torch.no_grad()"
        )
    options = {name: value for name, value in arguments.items() if name not in tensors}
    return apply(
        OpsmithOperator, _Call(entry, backward, slope, run, list(tensors), options), *tensors.values()
    )


@dataclass
class _Call:
    """All of a call but its input tensors, which autograd must see."""

    entry: Registered
    backward: Backward
    slope: Slope | None
    run: Run
    inputs: list[str]
    options: Arguments

    def compute(self, tensors: Sequence[Tensor]) -> Any:
        return self.run(self.entry, self.options | dict(zip(self.inputs, tensors, strict=True)))

    def save(self, ctx: Any, tensors: Sequence[Tensor], result: Any) -> None:
        """Only the tensors that the backward names are kept alive for it."""
        outputs = result if isinstance(result, tuple) else (result,)
        known = zip([*self.inputs, *self.entry.signature.outputs], [*tensors, *outputs], strict=True)
        kept = {name: tensor for name, tensor in known if name in self.backward.names}
        ctx.call, ctx.kept = self, list(kept)
        if self.entry.built_in and len(outputs) > 1:  # their backwards take None for an unused output
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*kept.values(), *(outputs if self.slope else ()))

    def gradients(self, ctx: Any, grads: tuple[Tensor, ...]) -> list[Tensor | None]:
        backward, saved, name = self.backward, ctx.saved_tensors, self.entry.name
        needs = frozenset(itertools.compress(self.inputs, ctx.needs_input_grad[1:]))
        arguments = {key: value for key, value in self.options.items() if backward.takes_option(key)}
        arguments.update(zip(ctx.kept, saved, strict=False))
        if "needs" in backward.names:
            arguments["needs"] = needs
        grad = self.slope(grads[0], saved[-1]) if self.slope else grads if len(grads) > 1 else grads[0]
        found = inheritance.call(functools.partial(backward.function, grad, **arguments))
        if not isinstance(found, Mapping):
            raise TypeError(
                f"{name}: its backward returned {type(found).__name__}, but must return a dict from "
                "inputs' names to their gradients"
            )
        if missing := [each for each in self.inputs if each in needs and found.get(each) is None]:
            raise NoGradient(name, missing[0])
        return [found[each] if each in needs else None for each in self.inputs]


class OpsmithOperator(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        result = below(call.compute, tensors)
        call.save(ctx, tensors, result)
        if inheritance.any_to_bequeath():
            inheritance.bequeath(ctx)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.gradients(ctx, grads)
