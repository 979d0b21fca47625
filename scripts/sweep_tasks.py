"""Checks one operator's kernels at a few dtypes, or times one group, in a process of its own."""

import importlib
import multiprocessing
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from opsmith._harness.check.request import Collector, Request
from opsmith._harness.check.result import Result
from opsmith._runtime.operators import kernels

_CASE_SECONDS = 30
_TRIES = 3
#: Forks share one import of PyTorch. The server never touches the GPU, so each can start it afresh.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["opsmith._harness.check.schedule", "opsmith._harness.bench.session"])


@dataclass(frozen=True)
class Task:
    stage: str  #: "check", or one of compute-sanitizer's tools
    operator: str
    kernels: frozenset[str]
    dtypes: tuple[str, ...]
    seeds: int
    device: str

    def __str__(self) -> str:
        return f"{self.stage} {self.operator} {', '.join(self.dtypes)}"


@dataclass(frozen=True)
class Outcome:
    checked: frozenset[str]  #: the kernels that took at least one case
    failed: frozenset[str]
    message: str = ""
    seconds: float = 0


def run(task: Task, timeout: float) -> Outcome:
    """Tasks share the GPU's memory, so one that finds none left is tried again."""
    for _ in range(_TRIES - 1):
        if "out of memory" not in (outcome := _run_once(task, timeout)).message:
            return outcome
    return _run_once(task, timeout)


def _run_once(task: Task, timeout: float) -> Outcome:
    """A fault on the GPU spoils only the task's own process."""
    replies, reply = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_work, args=(task, reply), daemon=True)
    process.start()
    reply.close()
    try:
        if replies.poll(timeout):
            outcome: Outcome = replies.recv()
            return outcome
        return Outcome(frozenset(), task.kernels, f"it was still running after {timeout:g} s")
    except EOFError:
        process.join()
        return Outcome(frozenset(), task.kernels, f"its process ended with status {process.exitcode}")
    finally:
        process.kill()


def timed(workloads: Path, group: str, options: list[str]) -> bool:
    """Runs `opsmith bench` on one group, in turns with the file's other groups."""
    process = _FORKS.Process(target=_bench, args=(workloads, group, options))
    process.start()
    process.join()
    return process.exitcode == 0


def _bench(workloads: Path, group: str, options: list[str]) -> None:
    from opsmith._cli import main
    from opsmith._harness import turns, workload_file

    # The import and the masks take seconds, and need no turn.
    importlib.import_module("torch._inductor.compile_fx")
    for workload in workload_file.read(workloads, [group]):
        if not workload_file.missing_files(workload):
            workload.case._operands()
    turns.join(workloads)
    sys.argv = ["opsmith", "bench", str(workloads), "--group", group, *options]
    main()


def _work(task: Task, reply: Connection) -> None:
    import torch

    torch.set_num_threads(1)
    began = time.monotonic()
    try:
        results = list(_results(task))
    except Exception:  # The sweep must learn whether memory ran out.
        reply.send(Outcome(frozenset(), task.kernels, traceback.format_exc()))
        return
    # A kernel needn't take every dtype. The sweep sees to it that it takes one.
    failures = [each for result in results for each in result.failures if each.kind != "nothing-checked"]
    blamed = {failure.kernel.partition(":")[0] for failure in failures}
    checked = frozenset(each.kernel for result in results for each in result.summaries if each.telling)
    failed = task.kernels if "" in blamed else frozenset(blamed)
    reply.send(Outcome(checked, failed, "\n\n".join(map(str, failures)), time.monotonic() - began))


def _results(task: Task) -> Iterator[Result]:
    from opsmith._harness.check import schedule
    from opsmith._harness.check.supervise import Supervisor, checking_workers

    others = frozenset((task.operator, name) for name in kernels(task.operator) if name not in task.kernels)
    for seed in range(task.seeds):
        request = Request(task.operator, None, task.device, list(task.dtypes), seed, left_out=others)
        if task.stage == "check":
            # Tasks share the GPU, so none may take most of its memory for a huge case.
            schedule.run(replace(request, brief=True), (collector := Collector(request)).record)
        else:
            # The other tasks have the other cores.
            options = ["--racecheck-num-workers", "1"] if task.stage == "racecheck" else []
            supervisor = Supervisor(checking_workers(task.device), _CASE_SECONDS)
            collector = supervisor.under_sanitizer(request, task.stage, options)
        yield collector.result()
