"""Putting one variant through one case, and finding out why it failed."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from opsmith._harness.check import streams
from opsmith._harness.check.compare import Finding, Run, run_once
from opsmith._harness.check.data import Data
from opsmith._harness.check.fixture import BadCase, Fixture
from opsmith._harness.check.guarded import count_differences
from opsmith._harness.check.memory import Memory
from opsmith._harness.check.request import DeviceLost
from opsmith._harness.check.subjects import Variant
from opsmith._runtime.native import core

_MARKER = 3.0  # exact in every dtype


@dataclass
class Outcome:
    finding: Finding | None = None
    over_bound: float = 0.0
    over_torch: float | None = None
    run: Run | None = None  #: the one that failed, or else the first
    gradients_checked: bool = False


def finding_for(error: Exception, device: str) -> Finding:
    """Raises DeviceLost if the error was a fault on the GPU."""
    message = f"{type(error).__name__}: {error}".strip()
    if device != "cpu":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as fault:
            raise DeviceLost(str(fault).splitlines()[0]) from error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = frame.filename.startswith(__file__.rpartition("/")[0])
    return Finding("error", message if ours else f"{message} (at {frame.filename}:{frame.lineno})")


class Trial:
    def __init__(self, fixture: Fixture, variant: Variant) -> None:
        self._fixture, self._variant = fixture, variant

    def run(self, kinds: Sequence[Data], *, on_streams: bool) -> Outcome:
        """Each kind of data in turn, in the same buffers."""
        outcome = Outcome()
        try:
            outcome.finding = self._values(kinds, outcome)
            has_output = outcome.run and outcome.run.elements
            if not outcome.finding and on_streams and self._fixture.on_gpu and has_output:
                outcome.finding = streams.check(self._fixture, self._variant)
        except (core.Unsupported, BadCase):
            raise
        except Exception as error:
            outcome.finding = finding_for(error, self._fixture.device)
        return outcome

    def _values(self, kinds: Sequence[Data], outcome: Outcome) -> Finding | None:
        # Every run is queued before any is judged, so that a GPU is waited for once.
        first = outcome.run = self._once(kinds[0])
        again = self._once(kinds[0]).outputs if self._variant.deterministic else []
        differences = [
            count_differences(self._fixture.statistics, old, new)
            for old, new in zip(first.outputs, again, strict=False)
        ]
        for run in [first, *map(self._once, () if first.malformed else kinds[1:])]:
            outcome.over_bound = max(outcome.over_bound, run.over_bound)
            if (over_torch := run.over_torch) is not None:
                outcome.over_torch = max(outcome.over_torch or 0, over_torch)
            if run.finding:
                outcome.run = run
                return run.finding if run.finding.ratio is None else self._diagnose(run.finding)
            if run is first and any(count() for count in differences):
                return Finding(
                    "nondeterministic", "two runs differ in their bits, and its plan says they can't"
                )
        return None

    def _once(self, data: Data, fixture: Fixture | None = None, *, clean_bands: bool = False) -> Run:
        fixture = fixture or self._fixture
        storages = fixture.sample(data).storages
        if clean_bands:
            storages = {
                name: buffer.with_zeros_around(storages[name]) for name, buffer in fixture.buffers.items()
            }
        fixture.load(storages)
        return run_once(fixture, self._variant, data, fixture.memory)

    def _in_memory_holding(self, value: float, data: Data) -> Run:
        fixture = self._fixture
        outputs = {
            name: buffer.poisoned(value)
            for name, buffer in fixture.buffers.items()
            if name in fixture.outputs
        }
        fixture.load(fixture.sample(data).storages | outputs)
        return run_once(fixture, self._variant, data, Memory(fixture.device, value=value))

    def _diagnose(self, finding: Finding) -> Finding:
        """Changes one circumstance at a time, to see which one the wrong values depend on."""
        assert finding.ratio is not None
        data, wrong = finding.data, finding.ratio > 1

        def because(kind: str, cause: str) -> Finding:
            return replace(finding, kind=kind, message=f"{cause}\n{finding.message}")  # type: ignore[arg-type]

        if any(not self._once(data).finding for _ in range(3)):
            return because("nondeterministic", "it is right on some runs and wrong on others")
        for marker in (_MARKER, _MARKER + 1):
            outputs = self._in_memory_holding(marker, data).outputs
            if not outputs or not (outputs[finding.output].to(torch.complex128)[wrong] == marker).all():
                break
        else:
            return because("unwritten-output", "it leaves part of its output as it found it")
        if not self._in_memory_holding(0, data).finding:
            return because(
                "uninitialized-read", "it is right only if its output and workspace start as zeros"
            )
        if not self._once(data, clean_bands=True).finding:
            return because(
                "out-of-bounds-read", "it is right only if the memory around its inputs holds zeros"
            )
        if not self._once(data, self._fixture.twin()).finding:
            return because("stale-state", "it is right in new buffers, and wrong when their values change")
        return finding
