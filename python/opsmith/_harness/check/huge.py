"""Runs one case past 2³¹ elements. It repeats a small case, so that the reference stays small."""

import contextlib
import math
import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opsmith._harness.check.compare import Finding
from opsmith._harness.check.fixture import Fixture
from opsmith._harness.check.guarded import NAN_BYTE
from opsmith._harness.check.repeat import Known, Repetition, known_results, repetitions
from opsmith._harness.check.trial import finding_for
from opsmith._harness.subjects import KernelSubject, Subject
from opsmith._runtime.native import core

LIMIT = 2**31
TOPIC = "2³¹ elements"
DEVICES = ("cuda",)
QUESTION = "does a 32-bit offset overflow?"
_SHARE_OF_MEMORY = 2 / 3
_REHEARSAL = 128  # A run that is this many times smaller tells how long the real one would take.
_MOST_SECONDS = 4
_PIECES = 64  # A result is compared in this many, to say where it goes wrong.


class TooCostly(Exception):
    """The case would take too much time or memory."""


@dataclass(frozen=True)
class HugeCase:
    fixture: Fixture  #: of one repeat
    repetition: Repetition
    known: list[Known]

    @staticmethod
    def repeating(fixture: Fixture, *, may_triple: bool = True) -> "HugeCase | None":
        for repetition in repetitions(fixture.case, fixture.declaration.outputs):
            if known := known_results(fixture, repetition):
                # With a period that divides 2³², an offset that wraps would find the same values.
                if may_triple and repetition.period.bit_count() == 1 and not repetition.index:
                    with contextlib.suppress(ValueError):
                        longer = fixture.twin(repetition.case(fixture.case, 3))
                        if tripled := HugeCase.repeating(longer, may_triple=False):
                            return tripled
                return HugeCase(fixture, repetition, known)
        return None

    def run(self, subject: Subject) -> Finding | None:
        """Raises Unsupported if the subject refuses the case."""
        times, size = self._largest_affordable()
        try:
            for _ in range(2):  # The first run may have compiled.
                finding, seconds = self._attempt(subject, max(times // _REHEARSAL, 2), 0)
                if finding or seconds * _REHEARSAL < _MOST_SECONDS:
                    return finding or self._attempt(subject, times, size)[0]
        finally:
            torch.cuda.empty_cache()
        raise TooCostly(f"it would take {seconds * _REHEARSAL:.0f} s")

    def _largest_affordable(self) -> tuple[int, int]:
        """Returns the repeats and their bytes. If memory allows, an input passes the limit."""
        fixture, expected = self.fixture, self.fixture.sample("normal").expected
        inputs = [fixture.buffers[name].tensor for name in self.repetition.names]
        outputs = fixture.declaration.outputs_of(fixture.arguments)
        grown = {each.result for each in self.known if each.axis is not None}
        new = [
            expected[result].truth.to(expected[result].dtype)
            for result, name in enumerate(outputs)
            if result in grown and name not in fixture.buffers
        ]
        for leaders in (inputs, inputs + new):
            times = math.ceil(LIMIT * (1 + 1 / _PIECES) / max(x.numel() for x in leaders))
            size = self._band() + times * sum(x.numel() * x.itemsize for x in inputs + new)
            if size <= _SHARE_OF_MEMORY * _free_bytes(fixture.device):
                return times, size
        raise TooCostly(f"it needs {size / _SHARE_OF_MEMORY / 2**30:.0f} GiB of free memory")

    def _band(self) -> int:
        """An offset that wraps reaches this many bytes back."""
        largest = max((self.fixture.buffers[name].tensor for name in self.repetition.names), key=Tensor.numel)
        return LIMIT * max(largest.itemsize, self.fixture.dtype.itemsize)

    def _attempt(self, subject: Subject, times: int, size: int) -> tuple[Finding | None, float]:
        fixture, repetition = self.fixture, self.repetition
        try:
            # PyTorch carves what follows out of this block. So outputs start as NaN, and an offset that
            # wraps lands in the band or in another tensor, where it can't fault.
            torch.cuda.empty_cache()
            torch.full([size + size // _PIECES], NAN_BYTE, dtype=torch.uint8, device=fixture.device)
            _band = torch.empty(self._band() if size else 0, dtype=torch.uint8, device=fixture.device)
            tensors = repetition.tensors(
                fixture.case, fixture.views(fixture.sample("normal").storages), times
            )
            arguments = repetition.case(fixture.case, times)._bind(tensors)
            if not fixture.reference.accepts(arguments):
                raise core.Unsupported("its spec doesn't accept the case")
            if isinstance(subject, KernelSubject):  # This is the untuned choice, so nothing is raced.
                subject = replace(subject, selector=subject.configurations(arguments)[0])
            call = subject.bind(arguments)
            _synchronize(fixture.device)
            start = time.perf_counter()
            results = fixture.declaration.results(call(arguments), arguments)
            _synchronize(fixture.device)
            seconds = time.perf_counter() - start
            wrong = next(filter(None, (self._wrong(known, results, times) for known in self.known)), None)
        except torch.OutOfMemoryError:
            raise TooCostly("the GPU ran out of memory") from None
        except core.Unsupported:
            raise
        except Exception as error:
            raise core.Unsupported(finding_for(error, fixture.device).message.splitlines()[0]) from None
        change = f"when the first size of {repetition.names[0]} becomes {repetition.period * times:,}"
        if wrong and size:
            return Finding("index-overflow", f"past 2³¹ elements, {change}: {QUESTION}\n{wrong}"), seconds
        return Finding("wrong-values", f"{change}\n{wrong}") if wrong else None, seconds

    def _wrong(self, known: Known, results: list[Tensor], times: int) -> str:
        """Each element has one right value in all the repeats, so only its extremes need comparing."""
        expected = self.fixture.sample("normal").expected[known.result]
        repeats = known.repeats(results[known.result], times)
        if repeats.shape[1:] != expected.truth.shape:
            return f"the output's shape is {list(results[known.result].shape)}"
        for index, piece in enumerate(pieces := repeats.chunk(_PIECES)):
            if any(expected.measure(extreme)()[0] > 1 for extreme in _extremes(piece)):
                if self.repetition.index:
                    return f"it is wrong where {self.repetition.index} points at the far end"
                return f"the first wrong element is about {index / len(pieces):.0%} of the way through"
        return ""


def _extremes(repeats: Tensor) -> list[Tensor]:
    if repeats.is_complex():
        return [torch.view_as_complex(each) for each in _extremes(torch.view_as_real(repeats))]
    ordered = repeats.half() if repeats.itemsize == 1 else repeats  # PyTorch can't compare fp8.
    return [each.to(repeats.dtype).contiguous() for each in (ordered.amin(0), ordered.amax(0))]


def _free_bytes(device: str) -> float:
    torch.cuda.empty_cache()
    return math.inf if device == "cpu" else torch.cuda.mem_get_info(device)[0]


def _synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)
