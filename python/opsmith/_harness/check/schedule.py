"""Orders a check's steps: the given cases, those derived from them, and the huge one."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from opsmith._harness.check import huge, sanitize
from opsmith._harness.check.jobs import jobs_for
from opsmith._harness.check.request import Event, Finished, Paused, Placed, Request
from opsmith._harness.check.runner import Findings, Runner
from opsmith._harness.portable import Portable
from opsmith._harness.reference import BadCase
from opsmith._runtime.machine import default_device

Step = tuple[Runner, torch.dtype, Callable[[], Findings]]


def work(request: Request | Portable, send: Callable[[Event], None]) -> None:
    """A worker's process starts here."""
    given: Request = request.unpacked() if isinstance(request, Portable) else request
    if not given.device:
        given = replace(given, device=default_device())
        send(Placed(given.device))
    run(given, send)


def run(request: Request, emit: Callable[[Event], None]) -> None:
    runners = [Runner(request, job, emit) for job in jobs_for(request)]
    place, shares = request.share
    refusal, ran = None, request.first_step > 0
    with contextlib.nullcontext() if request.device == "cpu" else torch.cuda.device(request.device):
        for step, (runner, dtype, take) in enumerate(_steps(request, runners)):
            if step < request.first_step or dtype not in runner.job.dtypes[place::shares]:
                continue
            try:
                emit(Finished(step, *take()))
                ran = True
            except BadCase as error:
                if request.cases is None:
                    raise
                # A case that the caller gave may make sense for only some of the dtypes.
                refusal = refusal or error
                emit(Paused())
    if refusal and not ran:
        raise refusal


def _steps(request: Request, runners: Sequence[Runner]) -> Iterator[Step]:
    everything = [(runner, dtype) for runner in runners for dtype in runner.job.dtypes]
    if request.sanitizer and request.brief:
        for runner, dtype in everything:
            for case in runner.handy(dtype, sanitize.TOOLS[request.sanitizer[0]]) if runner.waiting() else ():
                yield runner, dtype, partial(runner.briefly, dtype, case)
        return
    for runner, dtype in everything:
        for index, case in enumerate(runner.job.cases):
            if case.applies(dtype, request.device):
                yield runner, dtype, partial(runner.given, dtype, index)
    if not request.explore or request.sanitizer:
        return
    place, shares = request.share
    for runner in runners:
        for dtype in runner.job.dtypes[place::shares]:
            yield from ((runner, dtype, partial(runner.derived, dtype, x)) for x in runner.explore(dtype))
    for runner in runners if request.device.startswith(huge.DEVICES) and not request.brief else ():
        used = [x for x in runner.job.dtypes if runner.cases_at(x)]
        # The narrowest needs the least memory, but few kernels take 8 bits.
        for dtype in sorted(used, key=lambda dtype: (dtype.itemsize == 1, dtype.itemsize))[:1]:
            yield runner, dtype, partial(runner.past_the_limit, dtype)
