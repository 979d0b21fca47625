"""Turns a benchmark of a forward pass into one of the forward and backward passes together."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from opsmith._harness.bench.accuracy import Expected
from opsmith._harness.bench.operands import map_tensors
from opsmith._harness.bench.roofline import Work
from opsmith._harness.bench.runner import Benchmark
from opsmith._harness.declaration import Declaration, as_list
from opsmith._harness.reference import Reference, noise_like, torch_precision, widened
from opsmith._harness.subjects import Call, FunctionSubject, KernelSubject, Scope, Subject
from opsmith._runtime.modes import tuning
from opsmith._spec.case import Arguments
from opsmith._spec.operand import is_inexact

_GRADIENT = "the result's gradient"  # No parameter can have this name.


def _forward(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if name != _GRADIENT}


def _with_backward(call: Call, names: list[str], mutated: list[str]) -> Call:
    """The call returns the first result, and then the gradients that come from it."""

    def step(arguments: Arguments) -> list[Tensor]:
        with torch.enable_grad():
            leaves = {name: arguments[name].detach().requires_grad_() for name in names}
            given = _forward(arguments) | leaves
            given |= {name: given[name].clone() for name in mutated}  # A leaf can't be changed in place.
            result = [*as_list(call(given)), *map(given.get, mutated)]
            first = next(each for each in result if each is not None)
            if not first.requires_grad:
                raise ValueError("it has no backward: its result doesn't require a gradient")
            gradients = torch.autograd.grad(
                first, list(leaves.values()), arguments[_GRADIENT], materialize_grads=True
            )
        return [first.detach(), *gradients]

    return step


@dataclass(frozen=True)
class _Training:
    subject: Subject
    wrap: Callable[[Call], Call]

    @property
    def name(self) -> str:
        return self.subject.name

    @property
    def scope(self) -> Scope:
        return self.subject.scope

    def plan(self, arguments: Arguments) -> None:
        """One step under tuning meets the backward pass's problems too."""
        self.subject.plan(_forward(arguments))
        if isinstance(self.subject, KernelSubject):
            with tuning() if self.subject.tune else nullcontext():
                self.bind(arguments)(arguments)

    def bind(self, arguments: Arguments) -> Call:
        return self.wrap(self.subject.bind(_forward(arguments)))


def with_backward(benchmark: Benchmark, reference: Reference, wanted: Sequence[str]) -> Benchmark:
    """Gradients go to the `wanted` arguments or, if there are none, to all the floating inputs."""
    arguments, declared = benchmark.arguments, reference.declaration
    floating = [
        name
        for name, x in arguments.items()
        if isinstance(x, Tensor) and is_inexact(x) and x.itemsize > 1 and name not in declared.outputs
    ]
    if not (names := [name for name in floating if name in wanted] or floating):
        raise ValueError(f"backward needs a floating input, but {benchmark.name} has none")
    mutated, precision = declared.mutated_in(arguments), arguments.get("precision", "highest")

    def of_reference(given: Arguments, wide: bool = False) -> Any:
        with torch_precision(precision):
            return _with_backward(lambda each: reference.results(each, wide=wide), names, [])(given)

    arguments = arguments | {_GRADIENT: noise_like(reference.results(arguments)[0], 0)}
    exact = of_reference({name: map_tensors(widened, x) for name, x in arguments.items()}, wide=True)
    expected = Expected(Declaration(), exact, of_reference(arguments), precision, recompute=of_reference)

    def trained(subject: Subject) -> Subject:
        return _Training(subject, lambda call: _with_backward(call, names, mutated))

    return replace(
        benchmark,
        name=f"{benchmark.name} with backward",
        arguments=arguments,
        # A vendor's algorithm is a forward kernel alone.
        peers=[trained(each) for each in benchmark.peers if isinstance(each, FunctionSubject)],
        candidates=list(map(trained, benchmark.candidates)),
        expected=expected,
        work=Work(dtype=benchmark.work.dtype),
    )
