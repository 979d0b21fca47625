"""Turns calls into short samples for the engine's timer, which interleaves them in shuffled order."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from opsmith._harness.bench.audit import Audit
from opsmith._harness.bench.launches import launches_in
from opsmith._harness.bench.operands import Operands, bytes_of, storages_of
from opsmith._harness.capture import capture, side_stream
from opsmith._harness.subjects import Call, Scope
from opsmith._runtime.native import core
from opsmith._spec.case import Arguments
from opsmith._torch import compat

# A sample hides the few microseconds that a replay costs, but is short against the card's clock changes.
_SAMPLE_SECONDS = 1e-3
_MOST_CALLS = 128
_MOST_AUDITED_CALLS = 8

#: Runs some work as one interval of the timer, and returns its result.
Timed = Callable[[Callable[[], Any]], Any]


class Refusal(ValueError):
    """An implementation's time would mean nothing."""


@dataclass
class Replay:
    """One implementation's sample, ready to be repeated."""

    run: Callable[[Timed], object]
    calls: int  #: in one interval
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


def _whole(work: Callable[[], Any]) -> Callable[[Timed], object]:
    return lambda timed: timed(work)


def _rotation(call: Call, sets: Sequence[Arguments], calls: int) -> list[Any]:
    """Returns each set's last result. Each result lives for one turn, so that outputs rotate too."""
    results: list[Any] = [None] * len(sets)
    for turn in range(calls):
        index = turn % len(sets)
        results[index] = None
        results[index] = call(sets[index])
    return results


def _audited_calls(call: Call, audit: Audit, most: int, timed: Timed) -> None:
    """Each call gets new values and an interval of its own, so that none can reuse the last one's result."""
    index = audit.chance.randrange(len(audit.operands.sets))
    once = partial(timed, partial(call, audit.operands.sets[index]))
    try:
        for _ in range(audit.chance.randrange(most)):
            audit.renew(index)
            once()
        audit.check_twice(index, once)
    except Exception as error:  # It is anyone's code, and the others must still be timed.
        audit.complaint = audit.complaint or f"a timed call raised {type(error).__name__}: {error}"


def _audited_replays(graph: torch.cuda.CUDAGraph, results: list[Any], audit: Audit, timed: Timed) -> None:
    index, audit.is_captured = audit.chance.randrange(len(results)), True

    def once() -> Any:
        compat.gpu_sleep(100_000)  # Checking has left the GPU idle, and the launch must not be timed.
        timed(graph.replay)
        return results[index]

    audit.check_twice(index, once)


class HostTimer:
    """Times calls as they are made, by the wall clock."""

    def __init__(self, timer: core.Timer) -> None:
        self._timer = timer

    def prepare(
        self, call: Call, operands: Operands, scope: Scope, audit: Audit | None = None
    ) -> tuple[Replay, Any]:
        """Also returns the result of one call on the first set. It is valid until the next `prepare`."""
        calls = self._calls_in_a_sample(partial(call, operands.sets[0]), len(operands.sets))
        operands.restore()
        if audit:
            replay = Replay(
                partial(_audited_calls, call, audit, min(calls, _MOST_AUDITED_CALLS)), 1, scope=scope
            )
        else:
            replay = Replay(_whole(partial(_rotation, call, operands.sets, calls)), calls, scope=scope)
        return replay, call(operands.sets[0])

    def measure(self, replays: Sequence[Replay], rounds: int) -> None:
        """Replaces each replay's samples."""

        def timed(work: Callable[[], Any]) -> Any:
            self._timer.start()
            try:
                return work()
            finally:
                self._timer.stop()

        def sample(index: int) -> None:
            with replays[index].scope():
                replays[index].run(timed)

        samples = self._timer.interleave(len(replays), rounds, sample)
        for replay, seconds in zip(replays, samples, strict=True):
            replay.samples = [each / replay.calls for each in seconds]

    def _calls_in_a_sample(self, once: Callable[[], Any], sets: int) -> int:
        self.measure([probe := Replay(_whole(once), 1)], 1)
        calls = min(math.ceil(_SAMPLE_SECONDS / max(probe.seconds, 1e-9)), _MOST_CALLS)
        return sets * max(1, round(calls / sets))


class GraphTimer(HostTimer):
    """Times graph replays with events. All graphs share one pool, so they all write the same addresses."""

    def __init__(self, timer: core.Timer) -> None:
        super().__init__(timer)
        self._pool = torch.cuda.graph_pool_handle()
        # All are kept, failed ones too: destroying one frees the cuBLAS workspace that the others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def prepare(
        self, call: Call, operands: Operands, scope: Scope, audit: Audit | None = None
    ) -> tuple[Replay, Any]:
        writes, eager = operands.writes(), call(operands.sets[0])
        try:
            single, result = self._capture(partial(call, operands.sets[0]))
        except RuntimeError as error:
            self._pool = torch.cuda.graph_pool_handle()
            replay, result = super().prepare(call, operands, scope, audit)
            replay.note = f"timed with its host time, as it can't be captured: {str(error).splitlines()[0]}"
            return replay, result
        if not (launched := launches_in(single)):
            raise Refusal("its graph is empty: it launches nothing on PyTorch's current stream")
        reuses_memory = storages_of(eager).keys() & storages_of(result).keys()
        in_place = bool(operands.mutated or operands.writes() > writes or reuses_memory)
        single.replay()
        calls = self._calls_in_a_sample(single.replay, len(operands.sets))
        for arguments in operands.sets[1:] if audit else ():
            call(arguments)  # Whoever remembers results by address must have seen each, to be found out.
        if in_place and audit:
            calls = len(operands.sets)  # A set that is updated once can be checked.
        if not in_place:
            del result  # The rotation's outputs then begin where all the others' do.
        graph, last = self._capture(partial(_rotation, call, operands.sets, calls))
        graph.replay()
        if not in_place:
            result = last[0]
            for storage in storages_of(result).values():
                bytes_of(storage).fill_(0xFF)  # This is NaN. The right answer may be lying there already.
        operands.restore()
        (single if in_place else graph).replay()  # The rotation may update one set several times.
        run = partial(_audited_replays, graph, last, audit) if audit else _whole(graph.replay)
        return Replay(run, calls, launched), result

    def release(self) -> None:
        """Gives the pool back now, whoever still refers to a replay."""
        for graph in self._graphs:
            graph.reset()

    def _capture(self, work: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
        self._graphs.append(graph := torch.cuda.CUDAGraph(keep_graph=True))
        with _synchronising_raises():
            return graph, capture(graph, work, self._pool)

    def measure(self, replays: Sequence[Replay], rounds: int) -> None:
        compat.gpu_sleep(200_000)  # The host gets ahead, so that the first sample doesn't wait for it.
        super().measure(replays, rounds)


@contextmanager
def _synchronising_raises() -> Iterator[None]:
    """A call that synchronises then raises before it can invalidate a capture."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def timer_on(device: torch.device, seed: int = 0) -> Iterator[HostTimer]:
    """On a GPU, the block runs on a stream that can be captured."""
    if device.type != "cuda":
        yield HostTimer(core.Timer("cpu", seed=seed % 2**64))
        return
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream := side_stream(index := torch.cuda.current_device())):
            yield (timer := GraphTimer(core.Timer(f"cuda:{index}", stream.cuda_stream, seed % 2**64)))
        torch.cuda.synchronize()
        timer.release()


def wall_seconds(steps: Sequence[Callable[[], object]], rounds: int, device: str) -> list[list[float]]:
    """Times steps from an idle device until it is idle again, so that the host's work counts too."""
    timer = core.Timer("cpu")

    def wait() -> None:
        if device != "cpu":
            torch.cuda.synchronize(device)

    def sample(index: int) -> None:
        wait()
        timer.start()
        steps[index]()
        wait()
        timer.stop()

    return timer.interleave(len(steps), rounds, sample)
