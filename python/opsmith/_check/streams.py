"""Whether a kernel keeps to the stream that it is given."""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import torch

from opsmith._check.judge import Finding, judge
from opsmith._check.memory import Memory
from opsmith._check.subjects import Variant
from opsmith._check.workbench import Workbench

_DELAY_CYCLES = 3_000_000  # longer than the host takes to launch everything behind it


@functools.cache
def _side_stream(device: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def check(bench: Workbench, variant: Variant, memory: Memory) -> Finding | None:
    bench.sample("integer")  # made now, on the stream that will free it
    with torch.cuda.stream(_side_stream(bench.device)):
        torch.cuda.synchronize()
        finding = _behind_a_delay(bench, variant, memory) or _in_a_graph(bench, variant, memory)
        torch.cuda.synchronize()
    return finding


def _behind_a_delay(bench: Workbench, variant: Variant, memory: Memory) -> Finding | None:
    # This run leaves other values in the buffers, and does any slow setting up that a new stream needs.
    bench.load(bench.sample("integer").storages)
    memory.in_use.clear()
    variant.call(bench, memory)
    torch.cuda.synchronize()

    torch.cuda._sleep(_DELAY_CYCLES)
    bench.load(bench.sample("normal").storages)
    memory.in_use.clear()
    if finding := judge(bench, variant, "normal", variant.call(bench, memory), memory).finding:
        cause = "on a side stream it doesn't wait for its inputs: some of its work goes to another stream"
        return replace(finding, kind="wrong-stream", message=f"{cause}\n{finding.message}")
    return None


def _in_a_graph(bench: Workbench, variant: Variant, memory: Memory) -> Finding | None:
    memory.in_use.clear()
    try:
        graph, results = _capture(bench, variant, memory)
    except RuntimeError as error:
        if not variant.must_capture:  # a Python callable is free to synchronise
            return None
        cause = "it can't be captured in a CUDA graph: does it synchronise, allocate or use another stream?"
        return Finding("graph-capture", f"{cause}\n{str(error).splitlines()[0]}")
    for data in ("integer", "normal"):
        bench.load(bench.sample(data).storages)
        graph.replay()
        if finding := judge(bench, variant, data, results, memory).finding:
            cause = "its captured graph is wrong when replayed with new inputs"
            return replace(finding, kind="graph-capture", message=f"{cause}\n{finding.message}")
    return None


def _capture(bench: Workbench, variant: Variant, memory: Memory) -> tuple[torch.cuda.CUDAGraph, Any]:
    # torch.cuda.graph would empty the allocator's cache each time, which takes far longer than the check.
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    scratch = torch.empty(1, device=bench.device)
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        scratch.zero_()  # PyTorch warns of an empty graph
        results = variant.call(bench, memory)
    except BaseException:
        _end_capture(graph, pool, scratch, quietly=True)
        raise
    _end_capture(graph, pool, scratch, quietly=False)
    graph.scratch = scratch  # type: ignore[attr-defined]  # must live as long as the graph
    return graph, results


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any, scratch: torch.Tensor, *, quietly: bool) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # PyTorch's allocator and generator still believe in the capture, until told and shown otherwise.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
        with contextlib.suppress(RuntimeError):
            scratch.zero_()  # takes the pending error
        sound = torch.cuda.CUDAGraph()
        sound.capture_begin()
        scratch.zero_()
        sound.capture_end()
        if not quietly:
            raise
