"""Compiles many cases at once, each in a process, and lets them use the GPU only in turns."""

import contextlib
import fcntl
import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, TypeVar

import torch

Row = TypeVar("Row")
#: Builds, compiles and tunes a case, and returns what times it.
Preparation = Callable[[], Callable[[], Row]]

#: A case would otherwise make these during its turn.
_SLOW_IMPORTS = [
    "torch._inductor.compile_fx",
    "timm",
    "torchvision",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "gpt2", "hubert")),
]
_lock: list[IO[str]] = []  # one, in a case's process


def measure_all(cases: Sequence[Preparation[Row]]) -> Iterator[Row]:
    """Takes a case for each core at a time, since each process needs gigabytes. Fails only at the end."""
    at_once, failures = max(len(os.sched_getaffinity(0)), 2), len(cases)
    for first in range(0, len(cases), at_once):
        for row in _measure_together(cases[first : first + at_once]):
            failures -= 1
            yield row
    if failures:
        raise SystemExit(f"{failures} of the {len(cases)} cases failed: see the errors above")


def _measure_together(cases: Sequence[Preparation[Row]]) -> Iterator[Row]:
    """Nothing is timed until all are prepared, so that the host is quiet too."""
    context = multiprocessing.get_context("spawn")
    # Given all the cores each, the cases' threads spin while they wait for those that have none.
    threads = max(torch.get_num_threads() // len(cases), 1)
    with tempfile.NamedTemporaryFile() as lock:
        pipes = []
        for case in cases:
            ours, theirs = context.Pipe()
            context.Process(target=_serve, args=(case, threads, Path(lock.name), theirs)).start()
            theirs.close()
            pipes.append(ours)
        for pipe in [pipe for pipe in pipes if _receive(pipe)]:
            pipe.send("time it")
            yield from _receive(pipe)
        for pipe in pipes:
            pipe.close()


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Gives up the turn, for a step that is nearly all the host's."""
    _leave()
    yield
    _take()


def _receive(pipe: Connection) -> list[Any]:
    """One message, or none if the process has ended."""
    try:
        return [pipe.recv()]
    except EOFError:
        return []


def _serve(case: Preparation[Row], threads: int, lock_path: Path, pipe: Connection) -> None:
    torch.set_num_threads(threads)
    for module in _SLOW_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    _lock.append(lock_path.open())  # a lock on a file ends with its process, even in a crash
    torch._dynamo.on_compile_start(_leave)
    torch._dynamo.on_compile_end(_take)
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")  # making a context is slow, and needs no turn
    _take()
    measure = case()
    _leave()
    pipe.send("ready")
    if _receive(pipe):
        row = measure()
        _release_memory()
        pipe.send(row)
        _receive(pipe)  # ending a process would disturb the others' timing


def _take(_: object = None) -> None:
    for lock in _lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def _leave(_: object = None) -> None:
    _release_memory()
    for lock in _lock:
        fcntl.flock(lock, fcntl.LOCK_UN)


def _release_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
