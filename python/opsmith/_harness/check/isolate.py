"""Checks in another process, so that a kernel that crashes or hangs is just one more failure."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from opsmith._harness.check import sanitize
from opsmith._harness.check.request import Collector, DeviceLost, Request, Started
from opsmith._harness.check.result import Failure, Result
from opsmith._harness.targets import is_function
from opsmith._runtime.native import core

_PLANNING_ALLOWANCE = 10  # Planning may compile.
_SANITIZER_ALLOWANCE = 10
_CORES_PER_PROCESS = 4
_USUAL_PROCESSES = 4  # More would mostly wait for the GPU.
_ENDED = object()

Progress = Callable[[Started], None]


class Interrupted(KeyboardInterrupt):
    def __init__(self, result: Result) -> None:
        self.result = result  #: of what had been finished


class _Watch:
    def __init__(self, timeout: float, progress: Progress) -> None:
        self.timeout, self.progress = timeout, progress
        self._inboxes: list[queue.SimpleQueue[Any]] = []
        self._stopped = False

    def new_inbox(self) -> queue.SimpleQueue[Any]:
        self._inboxes.append(inbox := queue.SimpleQueue[Any]())
        if self._stopped:
            raise CancelledError
        return inbox

    def stop(self) -> None:
        self._stopped = True
        for inbox in self._inboxes:
            inbox.put(CancelledError())


def check_isolated(
    request: Request, timeout: float, progress: Progress, *, sanitized: bool = False, jobs: int | None = None
) -> Result:
    """The request's target and `like` must be text."""
    if sanitized:
        if request.device == "cpu":
            raise ValueError("--sanitize runs compute-sanitizer, which needs a GPU, but the device is cpu")
        sanitize.launcher("memcheck", Path())  # This fails now if the program is missing.
    count = _process_count(request, jobs)
    shares = [
        Collector(replace(request, share=(place, count), sanitized=sanitized)) for place in range(count)
    ]
    further: list[Failure] = []
    try:
        _check_shares(shares, _Watch(timeout, progress))
        for tool in sanitize.TOOLS if sanitized else ():
            further += under_sanitizer(request, tool, timeout, progress).failures
    except KeyboardInterrupt:
        further.append(Failure("interrupted", "Ctrl-C stopped the check, so these results are partial"))
        raise Interrupted(Collector.joined(shares, further).result()) from None
    return Collector.joined(shares, further).result()


def _process_count(request: Request, jobs: int | None) -> int:
    """Given cases stay in one process, which sees whether any dtype takes them."""
    if request.cases:
        return 1
    count = jobs or min(len(os.sched_getaffinity(0)) // _CORES_PER_PROCESS, _USUAL_PROCESSES)
    return max(min(count, len(request.dtypes)) if request.dtypes else count, 1)


def _check_shares(shares: Sequence[Collector], watch: _Watch) -> None:
    def check(collector: Collector) -> None:
        while not _supervise(collector, watch):
            collector.failures[-1] = _shrunk(collector.failures[-1], collector.request, watch)

    with ThreadPoolExecutor(len(shares)) as pool:
        try:
            for finished in as_completed([pool.submit(check, share) for share in shares]):
                finished.result()
        finally:
            watch.stop()


def _shrunk(failure: Failure, request: Request, watch: _Watch) -> Failure:
    """Shrinks a crash or a hang, at the cost of one more process."""
    request = replace(request, share=(0, 1), first_step=0, left_out=frozenset())
    request = replace(request, dtypes=[failure.dtype], cases=[failure.case], growing=True, explore=False)
    if not is_function(request.target, request.like):
        request = replace(request, operator=failure.operator, kernel=failure.kernel)
    collector = Collector(request)
    with contextlib.suppress(ValueError):  # The operator takes none of the smaller cases.
        if not _supervise(collector, watch) and (small := collector.failures[-1]).kind == failure.kind:
            return replace(failure, case=small.case, reproduce=small.reproduce)
    return failure


def under_sanitizer(
    request: Request, tool: str, timeout: float, progress: Progress, options: Sequence[str] = ()
) -> Collector:
    collector, done = Collector(request), False
    built_in = request.like is None and request.target in [x.name for x in core.operators() if not x.source]
    while not done:
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder, "log")
            collector.request = replace(collector.request, sanitizer=(tool, str(log)))
            known = len(collector.failures)
            try:
                launcher = [*sanitize.launcher(tool, log, built_in=built_in), *options]
                done = _supervise(collector, _Watch(timeout * _SANITIZER_ALLOWANCE, progress), launcher)
            except RuntimeError as error:
                raise RuntimeError(f"{tool}: {error}\n{sanitize.Log(log).news()}") from error
            complaint = sanitize.Log(log).news()
        if complaint and not done:  # memcheck stops the process at its first finding
            collector.failures[-1] = replace(collector.failures[-1], kind="sanitizer", message=complaint)
        elif complaint and len(collector.failures) == known:
            collector.failures.append(Failure("sanitizer", complaint))
    collector.failures = [replace(each, message=f"{tool}: {each.message}") for each in collector.failures]
    return collector


def _supervise(collector: Collector, watch: _Watch, launcher: Sequence[str] = ()) -> bool:
    """Whether the worker got to the end. If not, the collector blames a kernel and knows where to resume."""
    # memcheck knows the bounds of allocations, so each tensor must be one.
    environment = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if "memcheck" in launcher else {})
    command = [*launcher, sys.executable, "-P", "-m", "opsmith._harness.check.worker"]
    pipe, messages = subprocess.PIPE, watch.new_inbox()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, process_group=0) as worker:
        assert worker.stdin and worker.stdout
        threading.Thread(target=_relay, args=(worker.stdout, messages), daemon=True).start()
        try:
            pickle.dump(collector.request, worker.stdin)
            worker.stdin.flush()
            done = _follow(worker, messages, collector, watch)
            if launcher:  # Its log is complete only once it has ended.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    worker.wait(15)
            return done
        finally:
            if worker.returncode is None:
                os.killpg(worker.pid, signal.SIGKILL)


def _follow(
    worker: subprocess.Popen[bytes], messages: queue.SimpleQueue[Any], collector: Collector, watch: _Watch
) -> bool:
    while True:
        running = collector.running
        patience = watch.timeout * (_PLANNING_ALLOWANCE if running.planning else 1) if running else None
        try:
            message = messages.get(timeout=patience)
        except queue.Empty:
            overdue = f"it was still running after {patience:g} s (see --timeout)"
            collector.blame_running_kernel("hang", overdue)
            return False
        if message is None:
            return True
        if message is _ENDED or isinstance(message, DeviceLost):
            cause = _ending(worker.wait()) if message is _ENDED else str(message)
            collector.blame_running_kernel("crash", cause)
            return False
        if isinstance(message, Exception):
            raise message
        collector.record(message)
        if isinstance(message, Started):
            watch.progress(message)


def _relay(stream: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with contextlib.suppress(EOFError, pickle.UnpicklingError, ValueError):
        while True:
            messages.put(pickle.load(stream))
    messages.put(_ENDED)


def _ending(status: int) -> str:
    if status < 0:
        return f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"the process exited with status {status}"
