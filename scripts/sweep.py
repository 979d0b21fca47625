"""Verifies the built-in kernels and times the benchmark groups, leaving out what has a current record.

A kernel goes through the checker, memcheck and racecheck. `--stale` lists what would run, and needs no GPU.
"""

import argparse
import json
import math
import os
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import digests
import sweep_tasks

from opsmith._runtime.files import write_text
from opsmith._runtime.frameworks import dtype_name
from opsmith._runtime.native import core

STAGES = ("check", "memcheck", "racecheck", "bench")
SEEDS = 3
#: Starting a process under a sanitizer takes longer than most dtypes do.
DTYPES_AT_ONCE = {"check": 1, "memcheck": 4, "racecheck": 2}
MOST_GROUPS = 6  #: at a time, since one that waits for its turn keeps its operands on the GPU
#: The options of `opsmith bench` for a group, or for a family of groups.
BENCH_OPTIONS = {
    "matmul": ["--kernel", "cute"],
    "attention": ["--kernel", "cute"],
    "fused": ["--kernel", "cute"],
    "spmm.large": ["--no-tune"],
    "sddmm.large": ["--no-tune"],
}


@dataclass(frozen=True)
class Item:
    """A kernel, named "operator kernel", or a benchmark group."""

    name: str
    digest: str
    stages: tuple[str, ...]


def items(device: str) -> list[Item]:
    found = []
    for operator in core.operators():
        for kernel in (each for each in operator.kernels() if each.device == device):
            # A vendor's kernels would take most of racecheck's time. Each is named after its library.
            is_vendors = kernel.name.partition("_")[0] in core.Vendor.__members__
            stages = STAGES[: 1 if device == "cpu" else 2 if is_vendors else 3]
            found.append(Item(f"{operator.name} {kernel.name}", digests.of_kernel(kernel), stages))
    groups = digests.of_groups() if device == "cuda" else {}
    return found + [Item(name, digest, ("bench",)) for name, digest in groups.items()]


def shares_of(operator: str, stage: str) -> list[tuple[str, ...]]:
    """Divides the operator's dtypes among processes."""
    from opsmith._spec.discovery import spec_of

    names = tuple(map(dtype_name, spec_of(operator).dtypes))
    count = math.ceil(len(names) / DTYPES_AT_ONCE[stage])
    return [names[first::count] for first in range(count)]


class Sweep:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._path = options.results / "verified.jsonl"
        lines = self._path.read_text(encoding="utf-8").splitlines() if self._path.exists() else []
        self._entries = {entry["name"]: entry for entry in map(json.loads, lines)}

    def due(self, item: Item) -> list[str]:
        options = self._options
        words = {*item.name.split(), item.name, item.name.partition(".")[0]}
        if options.only and words.isdisjoint(options.only):
            return []
        wanted = [stage for stage in item.stages if stage in options.stages]
        return [stage for stage in wanted if options.again or stage not in self._passed(item)]

    def check(self, stage: str, due: list[Item]) -> int:
        """Kernels that share an operator share its inputs and references. It gives how many failed."""
        options, by_operator = self._options, defaultdict[str, dict[str, Item]](dict)
        for item in due:
            operator, kernel = item.name.split()
            by_operator[operator][kernel] = item
        device = "cpu" if options.device == "cpu" else "cuda:0"
        seeds = options.seeds if stage == "check" else 1
        shares = {operator: shares_of(operator, stage) for operator in by_operator}
        tasks = [
            sweep_tasks.Task(stage, operator, frozenset(kernels), dtypes, seeds, device)
            for operator, kernels in by_operator.items()
            for dtypes in shares[operator]
        ]
        tasks.sort(key=lambda task: -len(task.kernels))  # The longest mustn't come last.
        outcomes, failures = defaultdict[str, list[sweep_tasks.Outcome]](list), 0
        pool = ThreadPoolExecutor(options.jobs)
        try:
            running = {pool.submit(sweep_tasks.run, task, options.timeout): task for task in tasks}
            for future in as_completed(running):
                task = running[future]
                (finished := outcomes[task.operator]).append(future.result())
                print(f"{task} took {finished[-1].seconds:.0f} s", file=sys.stderr)
                if finished[-1].failed:
                    print(finished[-1].message, flush=True)
                if len(finished) == len(shares[task.operator]):
                    for kernel, item in by_operator[task.operator].items():
                        failed = any(kernel in outcome.failed for outcome in finished)
                        checked = any(kernel in outcome.checked for outcome in finished)
                        verdict = "FAILED" if failed else "passed" if checked else "declined every case"
                        failures += self._note(item, stage, verdict)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return failures

    def bench(self, groups: list[Item]) -> int:
        """Groups are prepared side by side, and take turns on the GPU. It gives how many failed."""
        (folder := self._options.results / "h100").mkdir(parents=True, exist_ok=True)

        def timed(name: str) -> bool:
            options = BENCH_OPTIONS.get(name) or BENCH_OPTIONS.get(name.partition(".")[0], [])
            options = ["--record", str(folder / f"{name}.json"), *options]
            return sweep_tasks.timed(digests.WORKLOADS, name, options)

        with ThreadPoolExecutor(min(self._options.jobs, MOST_GROUPS)) as pool:
            running = {pool.submit(timed, group.name): group for group in groups}
            return sum(
                self._note(running[future], "bench", "passed" if future.result() else "FAILED")
                for future in as_completed(running)
            )

    def _passed(self, item: Item) -> set[str]:
        """An entry counts for as long as its digest is the current one."""
        entry = self._entries.get(item.name, {})
        return set(entry["passed"]) if entry.get("digest") == item.digest else set()

    def _note(self, item: Item, stage: str, verdict: str) -> int:
        """Saves at once, so that a sweep that is cut short keeps what it found."""
        device = "cpu" if self._options.device == "cpu" else core.gpus()[0]["name"]
        passed = self._passed(item) | {stage} if verdict == "passed" else self._passed(item) - {stage}
        entry = {"name": item.name, "digest": item.digest, "device": device, "passed": sorted(passed)}
        self._entries[item.name] = entry
        write_text(self._path, "".join(json.dumps(each) + "\n" for _, each in sorted(self._entries.items())))
        print(f"{stage} {item.name}: {verdict}", flush=True)
        return int(verdict == "FAILED")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; default: all")
    parser.add_argument("--stale", action="store_true", help="only list what has no current record")
    parser.add_argument("--only", action="append", metavar="NAME", help="an operator, a kernel or a group")
    parser.add_argument("--again", action="store_true", help="also run what has a current record")
    parser.add_argument("--results", type=Path, default=digests.ROOT / "benchmarks/results", metavar="FOLDER")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one process")
    options = parser.parse_args()
    options.stages = options.stages or STAGES
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(STAGES)}")
    if options.seeds < SEEDS:
        parser.error(f"a record stands for at least {SEEDS} seeds")
    if options.device == "cuda" and not options.stale and not core.gpus():
        parser.error("there is no GPU: --stale lists what would run on one")
    return options


def main() -> int:
    options = parse()
    sweep, everything = Sweep(options), items(options.device)
    if options.stale:
        for item in everything:
            if stages := sweep.due(item):
                print(f"{item.name}: {' '.join(stages)}")
        return 0
    began, ran, failed = time.monotonic(), 0, 0
    for stage in STAGES:  # Stages never overlap, since racecheck slows all else several times over.
        due = [item for item in everything if stage in sweep.due(item)]
        failed += sweep.bench(due) if stage == "bench" else sweep.check(stage, due)
        ran += len(due)
    print(f"{ran} ran and {failed} failed, in {time.monotonic() - began:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
