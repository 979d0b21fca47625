"""Lets several processes share one GPU in turns, so that one may compile while another times."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import torch

from opsmith._torch import compat

_lock: list[IO[str]] = []  # one, once the process has joined


def join(lock: Path) -> None:
    """Waits for this process's first turn. It gives the turn up whenever `torch.compile` works."""
    _lock.append(lock.open())  # a lock on a file ends with its process, even in a crash
    compat.on_compile_start(leave)
    compat.on_compile_end(take)
    if torch.cuda.is_available():
        torch.zeros(1, device="cuda")  # making a context is slow, and needs no turn
    take()


def take(_: object = None) -> None:
    for lock in _lock:
        fcntl.flock(lock, fcntl.LOCK_EX)


def leave(_: object = None) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    for lock in _lock:
        fcntl.flock(lock, fcntl.LOCK_UN)


@contextlib.contextmanager
def aside() -> Iterator[None]:
    """Gives up the turn, for a step that is nearly all the host's."""
    leave()
    yield
    take()
