"""Whether a kernel keeps to the stream that it is given."""

import functools
from dataclasses import replace

import torch

from opsmith._harness.capture import capture
from opsmith._harness.check.compare import Finding, Run, run_once
from opsmith._harness.check.data import Data
from opsmith._harness.check.fixture import Fixture
from opsmith._harness.check.subjects import Variant
from opsmith._runtime.native import core


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def check(fixture: Fixture, variant: Variant) -> Finding | None:
    fixture.prepare(["normal", "integer"])  # now, on the stream that will free them
    with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        torch.cuda.synchronize()
        finding = _behind_a_delay(fixture, variant) or _in_a_graph(fixture, variant)
        torch.cuda.synchronize()
    return finding


def _behind_a_delay(fixture: Fixture, variant: Variant) -> Finding | None:
    # This run leaves other values in the buffers, and does any slow setting up that a new stream needs.
    fixture.load(fixture.sample("integer").storages)
    fixture.memory.in_use.clear()
    variant.call(fixture, fixture.memory)
    torch.cuda.synchronize()

    core.delay_stream_of(torch.empty(1, device=fixture.device))
    fixture.load(fixture.sample("normal").storages)
    if finding := run_once(fixture, variant, "normal", fixture.memory).finding:
        cause = "on a side stream it doesn't wait for its inputs: some of its work goes to another stream"
        return replace(finding, kind="wrong-stream", message=f"{cause}\n{finding.message}")
    return None


def _in_a_graph(fixture: Fixture, variant: Variant) -> Finding | None:
    fixture.memory.in_use.clear()
    graph = torch.cuda.CUDAGraph()
    try:
        results = capture(
            graph, lambda: variant.call(fixture, fixture.memory), torch.cuda.graph_pool_handle()
        )
    except RuntimeError as error:
        if not variant.must_capture:  # a Python callable is free to synchronise
            return None
        cause = "it can't be captured in a CUDA graph: does it synchronise, allocate or use another stream?"
        return Finding("graph-capture", f"{cause}\n{str(error).splitlines()[0]}")

    def replay(data: Data) -> Run:
        fixture.load(fixture.sample(data).storages)
        graph.replay()
        return Run(fixture, variant, data, results, fixture.memory)

    for run in (replay("integer"), replay("normal")):
        if finding := run.finding:
            cause = "its captured graph is wrong when replayed with new inputs"
            return replace(finding, kind="graph-capture", message=f"{cause}\n{finding.message}")
    return None
