"""Times each format against cuSPARSE on the graphs of workloads.toml, for docs/performance.md.

It takes seconds where `opsmith bench` takes minutes, since it times fewer kernels for fewer rounds, and
checks them only against each other. It needs a GPU, and OPSMITH_DATA for the real graphs.
"""

import argparse
import statistics
from pathlib import Path

import torch

import opsmith
from opsmith._harness import workload_file
from opsmith._harness.bench.operands import Operands, unprepared
from opsmith._harness.bench.timers import timer_on, wall_seconds
from opsmith._harness.subjects import KernelSubject
from opsmith._harness.workload import Workload
from opsmith._runtime.operators import operator_of
from opsmith.sparse._generate import generate

#: The first is the bar, and the best of its algorithms counts.
COLUMNS: dict[str, list[str | None]] = {
    "cuSPARSE": ["cusparse:csr=3,finite=1", "cusparse:csr=2"],
    "undecomposed": ["cuda.csr:piece=0"],
    "hyb": ["cuda.hyb"],
    "dispatched": [None],
}
LONG_CALL_FLOPS = 2e9


def microseconds(workload: Workload) -> list[float]:
    """Returns each column's median time."""
    operator, arguments = operator_of(workload.operator), workload.arguments("cuda")
    work, replays, expected = operator.describe(**arguments), {}, None
    with timer_on(gpu := torch.device("cuda")) as timer:
        operands = Operands(arguments, gpu, work["bytes"], cold=True)
        for kernel in (kernel for column in COLUMNS.values() for kernel in column):
            subject = KernelSubject(str(kernel), operator, kernel)
            subject.plan(arguments)
            replays[kernel], result = timer.prepare(subject.bind(arguments), operands, subject.scope)
            expected = result.clone() if expected is None else expected
            if not (result - expected).norm() <= 1e-5 * expected.norm():
                raise RuntimeError(f"{workload.name}: {kernel} disagrees with cuSPARSE")
        timer.measure(list(replays.values()), 1 if work["flops"] > LONG_CALL_FLOPS else 7)
    torch.cuda.empty_cache()
    return [min(replays[kernel].seconds for kernel in column) * 1e6 for column in COLUMNS.values()]


def print_group(name: str, entries: list[Workload]) -> None:
    columns = list(COLUMNS)
    print(f"\n| {name} | {columns[0]}, µs | {' | '.join(columns[1:])} |\n|---|{'---|' * len(columns)}")
    speedups = []
    for entry in (entry for entry in entries if not workload_file.missing_files(entry)):
        bar, *others = microseconds(entry)
        speedups.append([bar / other for other in others])
        cells = " | ".join(f"{each:.2f}×" for each in speedups[-1])
        print(f"| {entry.name} | {bar:.1f} | {cells} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}×" for column in zip(*speedups, strict=True))
    print(f"| geometric mean | | {' | '.join(means)} |")


def print_preparation(edges: int) -> None:
    """From CSR arrays on the GPU to the first product."""
    matrix = generate(edges // 500, edges, 5000, "cuda")
    x = torch.ones(matrix.shape[1], 32, device="cuda")
    out = opsmith.spmm(matrix, x)  # loads the kernels, whose memory is no part of the matrix's
    torch.cuda.synchronize()
    free, fresh = torch.cuda.mem_get_info()[0], {}

    def first_product() -> None:
        fresh.update(unprepared({"A": matrix}))
        opsmith.spmm(fresh["A"], x, out=out)

    ((seconds,),) = wall_seconds([first_product], 1, "cuda")
    extra = free - torch.cuda.mem_get_info()[0]
    print(f"{edges:,} edges: {seconds:.2f} s, and {extra / (8 * edges):.2f}× the CSR arrays in GPU memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=["spmm"], help="of spmm")
    parser.add_argument("--preparation", action="store_true", help="time preparing instead")
    options = parser.parse_args()
    if options.preparation:
        for edges in (10**7, 3 * 10**7, 10**8):
            print_preparation(edges)
        return
    workloads = workload_file.read(Path(__file__).with_name("workloads.toml"), options.groups)
    for group in dict.fromkeys(each.group for each in workloads):
        print_group(group, [each for each in workloads if each.group == group])


if __name__ == "__main__":
    main()
