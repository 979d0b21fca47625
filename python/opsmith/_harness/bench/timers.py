"""Timing contenders against each other: short samples, interleaved in shuffled order."""

import math
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch

from opsmith._harness.bench.launches import launches_in
from opsmith._harness.bench.operands import Arguments, Operands, storages_of
from opsmith._harness.capture import capture

Call = Callable[[Arguments], Any]
Scope = Callable[[], AbstractContextManager[object]]

# Long enough to hide the few microseconds that a replay costs, and short against the card's clock changes.
_SAMPLE_SECONDS = 1e-3
_MOST_CALLS = 128


class Refusal(ValueError):
    """A contender whose time would mean nothing."""


@dataclass
class Trial:
    """One contender's sample, ready to be repeated."""

    run: Callable[[], Any]
    calls: int  #: in one run
    launched: list[str] = field(default_factory=list)
    note: str = ""
    scope: Scope = nullcontext  #: entered, untimed, around each run
    samples: list[float] = field(default_factory=list)  #: seconds a call

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.seconds


def _rotation(call: Call, sets: Sequence[Arguments], calls: int) -> Any:
    """Returns the first set's result. Each result lives for one turn, so that outputs rotate too."""
    results: list[Any] = [None] * len(sets)
    for turn in range(calls):
        index = turn % len(sets)
        results[index] = None
        results[index] = call(sets[index])
    return results[0]


def _calls_for(seconds: float, sets: int) -> int:
    calls = min(math.ceil(_SAMPLE_SECONDS / max(seconds, 1e-9)), _MOST_CALLS)
    return sets * max(1, round(calls / sets))


class HostTimer:
    """Times calls as they are made, by the wall clock."""

    def prepare(self, call: Call, operands: Operands, scope: Scope) -> tuple[Trial, Any]:
        """A warmed-up contender's trial, and its result on the first set, valid until the next `prepare`."""
        (seconds,) = self._sample([Trial(partial(call, operands.sets[0]), 1)])
        calls = _calls_for(seconds, len(operands.sets))
        operands.restore_first()
        trial = Trial(partial(_rotation, call, operands.sets, calls), calls, scope=scope)
        return trial, call(operands.sets[0])

    def interleave(self, trials: Sequence[Trial], rounds: int, shuffler: random.Random) -> None:
        order = [trial for _ in range(rounds) for trial in shuffler.sample(trials, len(trials))]
        for trial, seconds in zip(order, self._sample(order), strict=True):
            trial.samples.append(seconds / trial.calls)

    def _sample(self, order: Sequence[Trial]) -> list[float]:
        times = []
        for trial in order:
            with trial.scope():
                start = time.perf_counter()
                trial.run()
                times.append(time.perf_counter() - start)
        return times


class GraphTimer(HostTimer):
    """Times graph replays with events. All graphs share one pool, so contenders write the same addresses."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # All are kept, failed ones too: destroying one frees the cuBLAS workspace that the others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def prepare(self, call: Call, operands: Operands, scope: Scope) -> tuple[Trial, Any]:
        writes, eager = operands.writes(), call(operands.sets[0])
        try:
            single, result = self._capture(partial(call, operands.sets[0]))
        except RuntimeError as error:
            self._pool = torch.cuda.graph_pool_handle()
            trial, result = super().prepare(call, operands, scope)
            trial.note = f"timed with its host time, as it can't be captured: {str(error).splitlines()[0]}"
            return trial, result
        if not (launched := launches_in(single)):
            raise Refusal("its graph is empty: it launches nothing on PyTorch's current stream")
        in_place = operands.writes() > writes or bool(storages_of(eager).keys() & storages_of(result).keys())
        single.replay()
        (seconds,) = self._sample([Trial(single.replay, 1)])
        calls = _calls_for(seconds, len(operands.sets))
        if not in_place:
            del result  # so that the rotation's outputs begin where every contender's do
        graph, last = self._capture(partial(_rotation, call, operands.sets, calls))
        graph.replay()
        if not in_place:
            result = last
            for storage in storages_of(result).values():
                # NaN in every float type, where the right answer may be lying already.
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).fill_(0xFF)
        operands.restore_first()
        (single if in_place else graph).replay()  # the rotation may update one set several times
        return Trial(graph.replay, calls, launched), result

    def release(self) -> None:
        """Gives the pool back now, whoever still refers to a trial."""
        for graph in self._graphs:
            graph.reset()

    def _capture(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        self._graphs.append(graph := torch.cuda.CUDAGraph(keep_graph=True))
        with _synchronising_raises():
            return graph, capture(graph, work, self._pool)

    def _sample(self, order: Sequence[Trial]) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
        torch.cuda._sleep(200_000)  # lets the host get ahead, so that the first sample doesn't wait for it
        for trial, (start, stop) in zip(order, events, strict=True):
            with trial.scope():
                start.record()
                trial.run()
                stop.record()
        torch.cuda.current_stream().synchronize()
        return [start.elapsed_time(stop) / 1e3 for start, stop in events]


@contextmanager
def _synchronising_raises() -> Iterator[None]:
    """It then does so before it can invalidate a capture."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


@contextmanager
def timer_on(device: torch.device) -> Iterator[HostTimer]:
    """On a GPU, the block runs on a stream that can be captured."""
    if device.type != "cuda":
        yield HostTimer()
        return
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            yield (timer := GraphTimer())
        torch.cuda.synchronize()
        timer.release()
