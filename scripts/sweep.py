"""Checks the built-in operators over many seeds, or under a sanitizer, on all cores at once.

Each outcome is added to the log as it comes. Run again, the sweep leaves out what the log shows to have
passed under the same label, so a long one can be done in parts.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import opsmith
from opsmith._check import sanitize
from opsmith._check.isolate import under_sanitizer
from opsmith._check.request import Request
from opsmith._check.result import Result
from opsmith._frameworks import dtype_name
from opsmith._native import core
from opsmith._specs import spec_of

SEEDS_PER_PROCESS = (
    10  # a process takes seconds to load the vendor libraries, and its first seed longer still
)
CASE_SECONDS = 30
#: They would take most of racecheck's time, and the passes of ours that they launch serve our kernels too.
VENDORS = ("cublas", "cublaslt", "cudnn", "cudnn_frontend", "cusparse")
#: Forks share one import of PyTorch. The server never touches the GPU, so each can start it afresh.
FORKS = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Task:
    stage: str
    operator: str
    dtype: str
    seeds: range

    def __str__(self) -> str:
        return f"{self.stage} {self.operator} {self.dtype} {self.seeds[0]}-{self.seeds[-1]}"

    def results(self, device: str) -> Iterator[Result]:
        for seed in self.seeds:
            if self.stage == "seeds":
                yield opsmith.check(self.operator, device=device, dtypes=[self.dtype], seed=seed)
                continue
            request, options = Request(self.operator, None, device, [self.dtype], seed), []
            if self.stage == "racecheck":
                request = replace(request, left_out=frozenset((self.operator, name) for name in VENDORS))
                options = ["--racecheck-num-workers", "1"]  # the other tasks have the other cores
            yield under_sanitizer(request, self.stage, CASE_SECONDS, lambda _: None, options).result()


def tasks_of(stages: Sequence[str], operators: Sequence[str], seeds: int) -> list[Task]:
    """Low seeds come first, so that a sweep that is cut short has met every operator."""
    batches = [
        range(seeds)[first : first + SEEDS_PER_PROCESS] for first in range(0, seeds, SEEDS_PER_PROCESS)
    ]
    return [
        Task(stage, operator, dtype_name(dtype), batch)
        for stage in stages
        for batch in (batches if stage == "seeds" else [range(1)])
        for operator in operators
        for dtype in spec_of(operator).dtypes
    ]


def work(task: Task, device: str, reply: Connection) -> None:
    torch.set_num_threads(1)
    failed = next((result for result in task.results(device) if not result.ok), None)
    reply.send("" if failed is None else str(failed))


def failure_of(task: Task, device: str, timeout: float) -> tuple[str, float]:
    """What went wrong, if anything, and the seconds taken. A fault on the GPU spoils only its own process."""
    began = time.monotonic()
    replies, reply = FORKS.Pipe(duplex=False)
    process = FORKS.Process(target=work, args=(task, device, reply), daemon=True)
    process.start()
    reply.close()
    try:
        failure = replies.recv() if replies.poll(timeout) else f"it was still running after {timeout:g} s"
    except EOFError:
        process.join()
        failure = f"its process ended with status {process.exitcode}"
    process.kill()
    return failure, time.monotonic() - began


def outcomes(
    pool: ThreadPoolExecutor, tasks: Sequence[Task], device: str, timeout: float
) -> Iterator[tuple[Task, str, float]]:
    """One stage at a time, since anything that runs beside racecheck takes several times longer."""
    for _, stage in itertools.groupby(tasks, lambda task: task.stage):
        running = {pool.submit(failure_of, task, device, timeout): task for task in stage}
        for future in as_completed(running):
            yield running[future], *future.result()


def passed_before(log: Path, label: str) -> set[str]:
    """A task's last outcome counts. A line that was cut short isn't one."""
    lines = log.read_text().splitlines() if log.exists() else []
    entries = [json.loads(line) for line in lines if line.endswith("}")]
    failures = {entry["task"]: entry["failure"] for entry in entries if entry["label"] == label}
    return {task for task, failure in failures.items() if not failure}


def main() -> int:
    built_in = [operator.name for operator in core.operators()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=["seeds", *sanitize.TOOLS])
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--label", default="", help="of the code, such as its commit")
    parser.add_argument("--operator", action="append", choices=built_in, metavar="NAME")
    parser.add_argument("--dtype", action="append", metavar="NAME")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one task")
    options = parser.parse_args()
    if options.device == "cpu" and set(options.stages) != {"seeds"}:
        parser.error("the sanitizers need a GPU, but the device is cpu")

    device = "cpu" if options.device == "cpu" else "cuda:0"
    label = f"{options.label} {device}".strip() + " without Hopper" * (
        os.getenv("OPSMITH_HIDE_HOPPER") == "1"
    )
    tasks = tasks_of(options.stages, options.operator or built_in, options.seeds)
    if unknown := set(options.dtype or ()) - {task.dtype for task in tasks}:
        parser.error(f"none of those operators has the dtype {min(unknown)}")
    tasks = [task for task in tasks if not options.dtype or task.dtype in options.dtype]
    passed = passed_before(options.log, label)
    due = [task for task in tasks if str(task) not in passed]
    FORKS.set_forkserver_preload(["opsmith._check.runner"])
    failed = 0
    pool = ThreadPoolExecutor(options.jobs)
    try:
        for task, failure, seconds in outcomes(pool, due, device, options.timeout):
            entry = {"label": label, "task": str(task), "failure": failure, "seconds": round(seconds, 1)}
            with options.log.open("a") as log:
                log.write(f"\n{json.dumps(entry)}")
            print(f"{task}: FAILED\n{failure}" if failure else f"{task}: passed", flush=True)
            failed += bool(failure)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    print(f"{len(due) - failed} passed, {failed} failed, {len(tasks) - len(due)} had passed before")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
