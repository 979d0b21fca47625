"""Compiles many cases at once, each in a process, and lets them use the GPU only in turns."""

import fcntl
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

import torch

Row = TypeVar("Row")
#: Builds, compiles and tunes a case, and returns what times it.
Preparation = Callable[[], Callable[[], Row]]


def measure_all(cases: Sequence[Preparation[Row]]) -> Iterator[Row]:
    """Nothing is timed until all are prepared, so that the host is quiet too."""
    context = multiprocessing.get_context("spawn")
    with tempfile.NamedTemporaryFile() as lock:
        workers = []
        for case in cases:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(case, Path(lock.name), theirs), daemon=True)
            process.start()
            theirs.close()
            workers.append((process, ours))
        ready = [(process, pipe) for process, pipe in workers if _receive(pipe)]
        failures = len(workers) - len(ready)
        for process, pipe in ready:
            pipe.send("time it")
            rows = _receive(pipe)
            failures += not rows
            process.join()
            yield from rows
    if failures:
        raise SystemExit(f"{failures} of the {len(cases)} cases failed: see the errors above")


def _receive(pipe: Connection) -> list[Row]:
    """One message, or none if the process has ended."""
    try:
        return [pipe.recv()]
    except EOFError:
        return []


def _serve(case: Preparation[Row], lock_path: Path, pipe: Connection) -> None:
    with lock_path.open() as lock:  # a lock on a file ends with its process, even in a crash

        def take(_: object = None) -> None:
            fcntl.flock(lock, fcntl.LOCK_EX)

        def leave(_: object = None) -> None:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            fcntl.flock(lock, fcntl.LOCK_UN)

        torch._dynamo.on_compile_start(leave)
        torch._dynamo.on_compile_end(take)
        if torch.cuda.is_available():
            torch.zeros(1, device="cuda")  # making a context is slow, and needs no turn
        take()
        measure = case()
        leave()
    pipe.send("ready")
    pipe.recv()
    pipe.send(measure())
