"""Captures a CUDA graph of anyone's code, and leaves PyTorch working if that fails."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opsmith._torch import compat

T = TypeVar("T")


@functools.cache
def side_stream(index: int) -> torch.cuda.Stream:
    """The default stream can't be captured."""
    return torch.cuda.Stream(index)


def capture(graph: torch.cuda.CUDAGraph, work: Callable[[], T], pool: Any) -> T:
    """Captures the current stream. `torch.cuda.graph` would also empty the allocator's cache, slowly."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        if gc.isenabled():  # Destroying an old graph would invalidate the capture.
            gc.disable()
            undo.callback(gc.enable)
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            result = work()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # The first error names the cause.
                _end(graph, pool)
            raise
        _end(graph, pool)
        return result


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch's allocator and generator stay in capture mode until another capture ends.
        with contextlib.suppress(RuntimeError):
            compat.end_allocating_to_pool(torch.cuda.current_device(), pool)
        with contextlib.suppress(RuntimeError):
            torch.zeros(1, device="cuda")  # This clears the pending error.
        empty = torch.cuda.CUDAGraph(keep_graph=True)
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()
        raise
