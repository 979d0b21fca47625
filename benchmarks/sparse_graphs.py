"""Times each format against cuSPARSE on the graphs of workloads.toml, for docs/performance.md.

It takes seconds where `opsmith bench` takes minutes, since it races fewer contenders for fewer rounds, and
checks them only against each other. It needs a GPU, and OPSMITH_DATA for the real graphs.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import opsmith
from opsmith._harness import workloads as _workloads
from opsmith._harness.bench.operands import Operands, unprepared
from opsmith._harness.capture import capture
from opsmith._runtime.native import core
from opsmith.sparse._generate import generate

#: The first is the bar, and the best of its algorithms counts.
COLUMNS: dict[str, list[str | None]] = {
    "cuSPARSE": ["cusparse:csr=3,finite=1", "cusparse:csr=2"],
    "undecomposed": ["cuda.csr:piece=0"],
    "hyb": ["cuda.hyb"],
    "dispatched": [None],
}
LONG_CALL_FLOPS = 2e9


def race(entry: _workloads.Entry, columns: list[str], tune: bool) -> list[float]:
    """Each column's median time, in µs."""
    operator, arguments = core.find_operator(entry.operator), entry.arguments("cuda")
    answers = operator.candidates(**arguments, kernel="cuda.direct")
    sets = Operands(arguments, torch.device("cuda"), answers["bytes"], cold=True).sets
    calls, rounds = (1, 1) if answers["flops"] > LONG_CALL_FLOPS else (max(len(sets), 4), 7)
    replays: dict[str | None, torch.cuda.CUDAGraph] = {}
    pool, expected = torch.cuda.graph_pool_handle(), None
    for kernel in (kernel for column in columns for kernel in COLUMNS[column]):
        with opsmith.tuning(tune and kernel is None):
            result = core.Function(operator)(**sets[0], kernel=kernel)
        expected = result if expected is None else expected
        if not (result - expected).norm() <= 1e-5 * expected.norm():
            raise RuntimeError(f"{entry}: {kernel} disagrees with cuSPARSE")

        def work(kernel: str | None = kernel) -> list[Any]:
            return [core.Function(operator)(**sets[i % len(sets)], kernel=kernel) for i in range(calls)]

        replays[kernel] = torch.cuda.CUDAGraph()
        capture(replays[kernel], work, pool)
    samples: dict[str | None, list[float]] = {kernel: [] for kernel in replays}
    for _ in range(rounds):
        for kernel in random.sample(list(replays), len(replays)):
            samples[kernel].append(microseconds(replays[kernel].replay) / calls)
    medians = {kernel: statistics.median(times) for kernel, times in samples.items()}
    return [min(medians[kernel] for kernel in COLUMNS[column]) for column in columns]


def microseconds(work: Callable[[], object]) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(200_000)  # lets the host get ahead
    start.record()
    work()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e3


def print_group(name: str, entries: list[_workloads.Entry], without: list[str], tune: bool) -> None:
    columns = [column for column in COLUMNS if column not in without]
    print(f"\n| {name} | {columns[0]}, µs | {' | '.join(columns[1:])} |\n|---|{'---|' * len(columns)}")
    speedups = []
    for entry in (entry for entry in entries if not entry.missing_files):
        bar, *others = race(entry, columns, tune)
        speedups.append([bar / other for other in others])
        print(f"| {entry} | {bar:.1f} | {' | '.join(f'{each:.2f}×' for each in speedups[-1])} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}×" for column in zip(*speedups, strict=True))
    print(f"| geometric mean | | {' | '.join(means)} |")


def print_preparation(edges: int) -> None:
    """From CSR arrays on the GPU to the first product."""
    matrix = generate(edges // 500, edges, 5000, "cuda")
    x = torch.ones(matrix.shape[1], 32, device="cuda")
    out = opsmith.spmm(matrix, x)  # loads the kernels, whose memory is no part of the matrix's
    torch.cuda.synchronize()
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    fresh = unprepared({"A": matrix})["A"]
    opsmith.spmm(fresh, x, out=out)
    torch.cuda.synchronize()
    seconds, extra = time.perf_counter() - start, free - torch.cuda.mem_get_info()[0]
    print(f"{edges:,} edges: {seconds:.2f} s, and {extra / (8 * edges):.2f}× the CSR arrays in GPU memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["spmm"], help="of spmm")
    parser.add_argument("--tune", action="store_true", help="tune what is dispatched")
    parser.add_argument("--without", action="append", default=[], help="leave this column out")
    parser.add_argument("--preparation", action="store_true", help="time preparing instead")
    options = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    if options.preparation:
        for edges in (10**7, 3 * 10**7, 10**8):
            print_preparation(edges)
        return
    workloads = _workloads.select(_workloads.read(Path(__file__).with_name("workloads.toml")), options.groups)
    for name, entries in workloads.items():
        print_group(name, entries, options.without, options.tune)


if __name__ == "__main__":
    main()
