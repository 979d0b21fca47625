"""Times in another process, which a kernel may crash."""

from collections.abc import Callable, Mapping
from typing import Any

from opsmith._harness.bench.results import Race, Record
from opsmith._harness.workers import Workers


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
