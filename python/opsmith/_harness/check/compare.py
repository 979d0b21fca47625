"""Compares one run with what is expected: its outputs' form, the memory around them, then their values."""

import cmath
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from opsmith._harness.check.data import Data
from opsmith._harness.check.expected import Expected, Overall
from opsmith._harness.check.fixture import Fixture
from opsmith._harness.check.locate import HUGE
from opsmith._harness.check.memory import Memory
from opsmith._harness.check.result import Kind
from opsmith._harness.reference import widened
from opsmith._harness.tables import counted
from opsmith._runtime.frameworks import dtype_name


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    data: Data = "normal"
    output: int = 0
    #: The errors of that output over their bounds, if its values are what is wrong.
    ratio: torch.Tensor | None = None


class Run:
    """A Run holds what one call left behind. It only queues work, and waits for a GPU when it is read."""

    def __init__(
        self, fixture: Fixture, data: Data, results: Any, memory: Memory, tensor_cores: bool
    ) -> None:
        self.data, sample, declaration = data, fixture.sample(data), fixture.declaration
        self._expected, self._untouched = sample.expected, sample.untouched
        self._highest = fixture.precision == "highest"
        self._split = tensor_cores and fixture.dtype == torch.float32 and self._highest
        mutated = declaration.mutated_in(fixture.arguments)
        returned = declaration.results(results, fixture.arguments)
        outputs = len(self._expected) - len(mutated)
        #: Messages name a result unless it is the first output.
        self._names = dict(enumerate(declaration.outputs_of(fixture.arguments)[1:], 1))
        self._names |= enumerate(mutated, outputs)
        wrong_form = _form(returned[: len(returned) - len(mutated)], self._expected[:outputs])
        self.malformed = wrong_form or _substitute(fixture, returned, data)
        if self.malformed:
            returned = []
        #: The outputs and the mutated inputs are copied, since the next run will use the same memory.
        self.outputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in returned]
        if data == "special" and not declaration.operator:
            self.outputs = list(map(_as_irregular_as, self.outputs, self._expected))
        self._errors = {i: self._expected[i].measure(x) for i, x in enumerate(self.outputs) if x.numel()}
        addresses = {output.data_ptr() for output in returned}
        watched = [(buffer, name, name in fixture.written) for name, buffer in fixture.buffers.items()]
        watched += [
            (buffer, "its output" if buffer.tensor.data_ptr() in addresses else "its workspace", True)
            for buffer in memory.in_use
        ]
        self._changes = [
            (buffer, name, writable, buffer.changes(fixture.statistics, writable=writable))
            for buffer, name, writable in watched
        ]

    @functools.cached_property
    def finding(self) -> Finding | None:
        return self.malformed or self._wrong_write() or self._wrong_output()

    @property
    def over_bound(self) -> float:
        return min(max((errors()[0] for errors in self._errors.values()), default=0), HUGE)

    @property
    def over_torch(self) -> float | None:
        measured = filter(None, map(self._overall, self._errors)) if self._highest else ()
        return max((rms / overall.of_torch for rms, overall in measured), default=None)

    @property
    def elements(self) -> int:
        """Counts those of the first output."""
        return self.outputs[0].numel() if self.outputs else 0

    def ratio(self) -> torch.Tensor:
        return self._expected[0].details(self.outputs[0])[0]

    def _wrong_write(self) -> Finding | None:
        for buffer, name, writable, pending in self._changes:
            changes = pending()
            if stray := buffer.describe_stray_write(changes, name):
                return Finding("out-of-bounds-write", stray, self.data)
            if changes.own and not writable:
                return Finding("input-changed", f"it changed its input {name}", self.data)
        for untouched, after in zip(reversed(self._untouched), reversed(self.outputs), strict=False):
            if complaint := untouched.complaint(after):
                return Finding("input-changed", complaint, self.data)
        return None

    def _wrong_output(self) -> Finding | None:
        for index, errors in self._errors.items():
            if errors()[0] > 1:
                return self._wrong_values(index)
            if not (measured := self._overall(index)):
                continue
            rms, overall = measured
            if rms > (limit := overall.limit_if_split if self._split else overall.limit):
                times, allowed = rms / overall.of_torch, limit / overall.of_torch
                message = f"its overall error is {times:.3g} times PyTorch's, and may be {allowed:.3g} times"
                return Finding("low-precision", f"on {self.data} data {message}", self.data)
        return None

    def _wrong_values(self, output: int) -> Finding:
        got, expected, data = self.outputs[output], self._expected[output], self.data
        ratio, bounds = expected.details(got)
        index = tuple(int(place) for place in numpy.unravel_index(int(ratio.argmax()), ratio.shape))
        bound = 0.0 if bounds is None else bounds[index].item()
        value, truth = widened(got[index]).item(), widened(expected.wanted(index, bound)).item()
        owner = f" of {self._names[output]}" if output in self._names else ""
        message = f"on {data} data, element {list(index)}{owner} is {value:.9g}, and should be {truth:.9g}"
        kind: Kind = "wrong-values"
        if not (cmath.isfinite(value) and cmath.isfinite(truth)):
            kind = "special-values" if data == "special" else kind
        elif bound:
            message += f" within {bound:.2g}"
            kind = "low-precision" if _slight_and_widespread(got, expected.truth, ratio) else kind
        elif bounds is not None:
            kind, message = "inexact", message + " exactly"
        return Finding(kind, message, data, output, ratio)

    def _overall(self, index: int) -> tuple[float, Overall] | None:
        overall = self._expected[index].overall
        rms = math.sqrt(self._errors[index]()[1] / self.outputs[index].numel())
        return (rms, overall) if overall and rms < HUGE * overall.of_torch else None


def _as_irregular_as(got: torch.Tensor, expected: Expected) -> torch.Tensor:
    """Whether an infinity stays one or becomes NaN depends on a function's order of operations."""
    if not got.is_floating_point():
        return got
    ours, truth = widened(got), widened(expected.truth)
    alike = (ours.isnan() & truth.isinf()) | (ours.isinf() & truth.isnan())
    return torch.where(alike, truth, ours).to(got.dtype)


def _substitute(fixture: Fixture, outputs: list[torch.Tensor], data: Data) -> Finding | None:
    for name, output in zip(fixture.declaration.outputs_of(fixture.arguments), outputs, strict=False):
        given = fixture.arguments.get(name)
        if isinstance(given, torch.Tensor) and given.numel() and given.data_ptr() != output.data_ptr():
            return Finding("unwritten-output", f"it returned a tensor other than {name}", data)
    return None


def _form(outputs: list[Any], expected: list[Expected]) -> Finding | None:
    if len(outputs) != len(expected):
        return Finding("wrong-shape", f"it returned {counted(len(outputs), 'output')}, not {len(expected)}")
    for got, wanted in zip(outputs, expected, strict=True):
        if not isinstance(got, torch.Tensor):
            return Finding("wrong-dtype", f"it returned {type(got).__name__}, which is not a PyTorch tensor")
        if got.shape != wanted.truth.shape:
            shapes = f"{list(got.shape)}, and should be {list(wanted.truth.shape)}"
            return Finding("wrong-shape", f"the output's shape is {shapes}")
        if got.dtype != wanted.dtype:
            dtypes = f"{dtype_name(got.dtype)}, and should be {dtype_name(wanted.dtype)}"
            return Finding("wrong-dtype", f"the output's dtype is {dtypes}")
        if got.device != wanted.truth.device:
            return Finding("wrong-dtype", f"the output is on {got.device}, not on {wanted.truth.device}")
    return None


def _slight_and_widespread(got: torch.Tensor, truth: torch.Tensor, ratio: torch.Tensor) -> bool:
    """Such errors come from the arithmetic. A slip of logic gives large ones."""
    error, size = (widened(got) - truth).abs().nan_to_num(), truth.abs().nan_to_num(0, 0, 0)
    widespread = (error > 0).sum() > 0.5 * error.numel() and (ratio > 0.25).sum() > 0.2 * error.numel()
    return bool(widespread and error.max() < size.max() / 32)
