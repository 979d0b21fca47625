"""Compiles many cases at once, each in a process, and lets them use the GPU only in turns."""

import contextlib
import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch

from opsmith._harness import turns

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
    turns.join(lock_path)
    measure = case()
    turns.leave()
    pipe.send("ready")
    if _receive(pipe):
        row = measure()
        turns.leave()
        pipe.send(row)
        _receive(pipe)  # ending a process would disturb the others' timing
