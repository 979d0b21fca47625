"""Settings that hold for the calls that one thread makes inside a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager

from opsmith._native import core


@contextmanager
def tuning(enabled: bool = True) -> Iterator[None]:
    """Inside, a call with no stored winner first races its kernels on scratch tensors, and stores the winner.

    Stored winners are used everywhere, inside or not, and by later processes.
    """
    with _mode("tuning", enabled):
        yield


@contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    """Inside, only plans that give the same bits on every run are used.

    PyTorch tensors also follow `torch.use_deterministic_algorithms`.
    """
    with _mode("deterministic", enabled):
        yield


@contextmanager
def _mode(name: str, enabled: bool) -> Iterator[None]:
    if not isinstance(enabled, bool):
        raise TypeError(f"{name}: enabled is {enabled!r}, but must be True or False")
    before = core.exchange_mode(name, enabled)
    try:
        yield
    finally:
        core.exchange_mode(name, before)
