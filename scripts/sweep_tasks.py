"""Checks one operator's kernels at one dtype, or times one group, in a process of its own."""

import multiprocessing
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection

from opsmith._harness.check.request import Collector, Request
from opsmith._harness.check.result import Result
from opsmith._runtime.operators import kernels

_CASE_SECONDS = 30
#: Forks share one import of PyTorch. The server never touches the GPU, so each can start it afresh.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["opsmith._harness.check.schedule", "opsmith._harness.bench.session"])


@dataclass(frozen=True)
class Task:
    stage: str  #: "check", or one of compute-sanitizer's tools
    operator: str
    kernels: frozenset[str]
    dtype: str
    seeds: int
    device: str

    def __str__(self) -> str:
        return f"{self.stage} {self.operator} {self.dtype}"


@dataclass(frozen=True)
class Outcome:
    checked: frozenset[str]  #: the kernels that took at least one case
    failed: frozenset[str]
    message: str = ""


def run(task: Task, timeout: float) -> Outcome:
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


def succeeds(command: list[str]) -> bool:
    """Runs `opsmith` with these arguments."""
    process = _FORKS.Process(target=_run_command, args=(command,))
    process.start()
    process.join()
    return process.exitcode == 0


def _run_command(command: list[str]) -> None:
    from opsmith._cli import main

    sys.argv = ["opsmith", *command]
    main()


def _work(task: Task, reply: Connection) -> None:
    import torch

    torch.set_num_threads(1)
    results = list(_results(task))
    # A kernel needn't take every dtype. The sweep sees to it that it takes one.
    failures = [each for result in results for each in result.failures if each.kind != "nothing-checked"]
    blamed = {failure.kernel.partition(":")[0] for failure in failures}
    checked = frozenset(each.kernel for result in results for each in result.summaries if each.telling)
    failed = task.kernels if "" in blamed else frozenset(blamed)
    reply.send(Outcome(checked, failed, "\n\n".join(map(str, failures))))


def _results(task: Task) -> Iterator[Result]:
    from opsmith._harness.check import schedule
    from opsmith._harness.check.supervise import Supervisor, checking_workers

    others = frozenset((task.operator, name) for name in kernels(task.operator) if name not in task.kernels)
    for seed in range(task.seeds):
        request = Request(task.operator, None, task.device, [task.dtype], seed, left_out=others)
        if task.stage == "check":
            # Tasks share the GPU, so none may take most of its memory for a huge case.
            schedule.run(replace(request, brief=True), (collector := Collector(request)).record)
        else:
            # The other tasks have the other cores.
            options = ["--racecheck-num-workers", "1"] if task.stage == "racecheck" else []
            supervisor = Supervisor(checking_workers(task.device), _CASE_SECONDS)
            collector = supervisor.under_sanitizer(request, task.stage, options)
        yield collector.result()
