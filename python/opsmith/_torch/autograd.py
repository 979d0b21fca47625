"""Recording a call, so that its backward function gives the gradients."""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opsmith._torch import compat, modes
from opsmith._torch.operator import TorchOperator
from opsmith._torch.shapes import describe
from opsmith._torch.signature import Arguments, as_result
from opsmith._torch.sparse import PATTERN_SLOTS

#: One of the methods by which a TorchOperator makes a call.
Run = Callable[[TorchOperator, Arguments], Any]


class NoGradient(RuntimeError):
    def __init__(self, operator: str, input: str) -> None:
        super().__init__(f"{operator}: {input} requires a gradient, but its backward gives none")
        self.input = input


@dataclass(frozen=True)
class Backward:
    """A backward function, and what it takes by name."""

    function: Callable[..., Mapping[str, Tensor | None]]
    names: frozenset[str]
    takes_any_option: bool

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(function: Callable[..., Any], *matrices: str) -> "Backward":
        """A function that names one of the sparse `matrices` gets its pattern as one `Pattern` tuple."""
        _, *parameters = inspect.signature(function).parameters.values()
        names = frozenset(p.name for p in parameters if p.kind != p.VAR_KEYWORD)
        slots = {name: [name + suffix for suffix in PATTERN_SLOTS] for name in names.intersection(matrices)}

        def with_patterns(grad: Any, /, **arguments: Any) -> Any:
            patterns = {name: tuple(map(arguments.pop, parts)) for name, parts in slots.items()}
            return function(grad, **arguments, **patterns)

        takes_any_option = len(names) < len(parameters)
        return Backward(with_patterns if slots else function, names.union(*slots.values()), takes_any_option)

    def takes_option(self, name: str) -> bool:
        return name != "kernel" and (self.takes_any_option or name in self.names)


def backward_of(entry: TorchOperator) -> Backward | None:
    rules = entry.rules
    function = rules.saving_backward if entry.saves and rules.saving_backward else rules.backward
    return Backward.of(function, *entry.signature.prepared) if function else None


def refuse_tangents(entry: TorchOperator, arguments: Arguments) -> None:
    for name, tensor in entry.signature.tensors(arguments).items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(
                f"{entry.name}: {name} has a forward-mode tangent, but only reverse mode is supported"
            )


def lost_gradient(entry: TorchOperator, name: str, why: str, remedy: str = "") -> ValueError:
    return ValueError(
        f"{entry.name}: {name} requires a gradient, which would be lost because {why}: "
        f"{remedy}detach it, or use torch.no_grad()"
    )


def record(entry: TorchOperator, arguments: Arguments, run: Run) -> Any:
    """Makes a call that needs a gradient."""
    recorder = Recorder(entry, run)
    forward = None if entry.saves else entry.rules.forward
    return forward(recorder, arguments) if forward else recorder.call(arguments)


@dataclass
class Recorder:
    """Makes calls of one operator that autograd records."""

    entry: TorchOperator
    run: Run

    def call(self, arguments: Arguments, backward: Backward | None = None) -> Any:
        """`backward` replaces the operator's own."""
        entry, signature = self.entry, self.entry.signature
        tensors = signature.tensors(arguments)
        for name in signature.mutated:
            if name in tensors and tensors[name].requires_grad:
                raise lost_gradient(entry, name, "the operator writes to it")
        if (backward := backward or backward_of(entry)) is None or not signature.outputs:
            name = next(name for name, tensor in tensors.items() if tensor.requires_grad)
            if not signature.outputs:
                raise lost_gradient(entry, name, "the operator only writes to its inputs")
            raise lost_gradient(entry, name, "the operator's spec names no backward", "write one, ")
        if entry.saving and not backward.names.isdisjoint(signature.saved):
            return self.call_saving(arguments)
        options = {name: value for name, value in arguments.items() if name not in tensors}
        call = _Call(entry, backward, self.run, list(tensors), options)
        if not compat.are_transforms_active():
            return OpsmithOperator.apply(call, *tensors.values())
        with compat.allow_single_level_function():
            return OpsmithOperator.apply(call, *tensors.values())

    def call_saving(self, arguments: Arguments) -> Any:
        """The backward pass gets the saved outputs, and the caller only the others."""
        assert self.entry.saving
        results = self.entry.saving.signature.results(Recorder(self.entry.saving, self.run).call(arguments))
        return as_result(results[name] for name in self.entry.signature.outputs)

    def validate(self, arguments: Arguments) -> None:
        """Raises what the operator would for these arguments."""
        describe(self.entry, arguments)


@dataclass
class _Call:
    """All of a call but its input tensors, which autograd must see."""

    entry: TorchOperator
    backward: Backward
    run: Run
    inputs: list[str]
    options: Arguments

    def compute(self, tensors: Sequence[Tensor]) -> Any:
        return self.run(self.entry, self.options | dict(zip(self.inputs, tensors, strict=True)))

    def save(self, ctx: Any, tensors: Sequence[Tensor], result: Any) -> None:
        """Only the tensors that the backward names are kept alive for it."""
        signature = self.entry.signature
        outputs = signature.results(result)
        known = zip([*self.inputs, *outputs], [*tensors, *outputs.values()], strict=True)
        kept = {name: tensor for name, tensor in known if name in self.backward.names}
        ctx.call, ctx.kept = self, list(kept)
        ctx.save_for_backward(*kept.values())
        if len(signature.differentiable) < len(outputs):
            ctx.mark_non_differentiable(
                *(x for name, x in outputs.items() if name not in signature.differentiable)
            )
        if self.entry.saves:  # A saved output has a gradient only in a second derivative.
            ctx.set_materialize_grads(False)
            ctx.layouts = {name: (x.shape, x.dtype) for name, x in outputs.items()}

    def gradients(self, ctx: Any, grads: tuple[Tensor, ...]) -> list[Tensor | None]:
        backward, name = self.backward, self.entry.name
        if self.entry.saves and all(grad is None for grad in grads):
            return [None] * len(self.inputs)
        needs = frozenset(itertools.compress(self.inputs, ctx.needs_input_grad[1:]))
        arguments = {key: value for key, value in self.options.items() if backward.takes_option(key)}
        arguments.update(zip(ctx.kept, ctx.saved_tensors, strict=True))
        if "needs" in backward.names:
            arguments["needs"] = needs
        grad = grads[0] if len(grads) == 1 else self._sort_gradients(ctx, grads, arguments)
        found = modes.call_in_inherited(backward.function, grad, **arguments)
        if not isinstance(found, Mapping):
            raise TypeError(
                f"{name}: its backward returned {type(found).__name__}, but must return a dict from "
                "inputs' names to their gradients"
            )
        if missing := [each for each in self.inputs if each in needs and found.get(each) is None]:
            raise NoGradient(name, missing[0])
        return [found[each] if each in needs else None for each in self.inputs]

    def _sort_gradients(self, ctx: Any, grads: Sequence[Tensor | None], arguments: Arguments) -> Any:
        """The results' gradients. A saved output's joins the arguments, as `grad_NAME`."""
        signature, results = self.entry.signature, []
        for name, grad in zip(signature.outputs, grads, strict=True):
            if name not in signature.differentiable:
                continue
            if name not in signature.saved:
                if grad is None:
                    shape, dtype = ctx.layouts[name]
                    grad = next(each for each in grads if each is not None).new_zeros(shape, dtype=dtype)
                results.append(grad)
            elif grad is not None:
                if f"grad_{name}" not in self.backward.names:
                    raise RuntimeError(
                        f"{self.entry.name}: its saved output {name} has a gradient, as in a second "
                        f"derivative, but its backward takes no grad_{name}"
                    )
                arguments[f"grad_{name}"] = grad
        return as_result(results)


class OpsmithOperator(compat.SingleLevelFunction):  # type: ignore[misc]
    """Inside the dispatcher, `torch.func` has already picked one of its levels. So this records that level
    alone, as PyTorch's own operators do, and its call of the operator goes on to the levels below."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        if compat.are_transforms_active():
            # Applying this function turned gradients off, but the lower levels need theirs.
            with torch.enable_grad(), compat.set_forward_grad_enabled(True):
                result = call.compute(tensors)
        else:
            result = call.compute(tensors)
        call.save(ctx, tensors, result)
        if modes.any_active():
            modes.attach(ctx)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.gradients(ctx, grads)
