"""Times in another process, which a kernel may crash."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opsmith._harness.bench.results import Race, Record
from opsmith._harness.workers import Died, Worker, Workers

#: A drawn problem that takes this long has hung.
_MOST_SECONDS = 120


def timing_workers(device: str) -> Workers:
    return Workers("opsmith._harness.bench.session", device)


def bench_isolated(
    workers: Workers, settings: Mapping[str, Any], finished: Callable[[Race], object] = lambda _: None
) -> Record:
    """`settings` are a Session's, with the target as text. Raises Died after a crash."""
    with workers.running(settings) as worker:
        while isinstance(message := worker.receive(), Race):
            finished(message)
    assert isinstance(message, Record)
    return message


class IsolatedDraws:
    """Runs a DrawSession. After a problem that crashes, hangs or loses the GPU, a new process goes on."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings, self._next = settings, 0
        self.record = Record({}, {}, 0)

    def run(self, finished: Callable[[Race], object]) -> Record:
        workers = Workers("opsmith._harness.bench.draw_session", self._settings["device"] or "")
        while self._next < self._settings["draw"]:
            with workers.running({**self._settings, "start": self._next}) as worker:
                empty = worker.receive()
                self.record = self.record if self._next else empty
                for race in self._races(worker):
                    self.record.races.append(race)
                    finished(race)
        return self.record

    def _races(self, worker: Worker) -> Iterator[Race]:
        first, running = self._next, None
        try:
            while (message := worker.receive(_MOST_SECONDS)) is not None:
                if isinstance(message, tuple):
                    self._next, running = message[0] + 1, message[1]
                elif isinstance(message, Race):
                    running = None
                    yield message
                else:
                    self._next, self.record.skipped = self._settings["draw"], message
        except (Died, TimeoutError) as error:
            if self._next == first:
                raise
            if running:
                hung = f"it was still running after {_MOST_SECONDS} s"
                running.timings[0].note = str(error) if isinstance(error, Died) else hung
                yield running
