import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text

from opsmith._cli import batch, options
from opsmith._cli.compiling import compiling
from opsmith._cli.options import console, print_json, with_matrices
from opsmith._cli.watch import Say, watch_sources
from opsmith._harness.check.isolate import Interrupted, check_isolated, process_count, repeating
from opsmith._harness.check.render import render
from opsmith._harness.check.request import Event, Finished, Request, Started
from opsmith._harness.check.result import Failure, Result
from opsmith._harness.check.supervise import checking_workers
from opsmith._harness.tables import Rows, show
from opsmith._harness.workers import Workers
from opsmith._jit.options import BuildOptions
from opsmith._runtime.machine import device_of


@compiling
def check(
    target: options.Target,
    device: options.Device = None,
    kernel: options.Kernel = None,
    dtype: options.Dtype = None,
    shape: options.Shape = None,
    matrix: options.Matrix = None,
    seed: options.Seed = 0,
    like: options.Like = None,
    examples: options.Examples = None,
    operator: Annotated[str | None, typer.Option(help="Only this one of a path's operators.")] = None,
    all_configs: Annotated[
        bool, typer.Option("--all-configs", help="Run every configuration on every case, not in turns.")
    ] = False,
    explore: Annotated[bool, typer.Option(help="Also try other layouts, sizes and values.")] = True,
    precision: options.Precision = None,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Also run compute-sanitizer's memcheck and racecheck.")
    ] = False,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds after which one case is a hang.")] = 30,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Processes that share the dtypes. Default: one for 4 cores, up to 4."),
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Show each dtype, and why cases were declined.")
    ] = False,
    watch: options.Watch = False,
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Test kernels against PyTorch."""
    place = device_of(device) if device is not None or sanitize else ""
    cases = with_matrices(shape, matrix, widths=(1, 33, 64)) or None
    request = Request(target, like, place, dtype or None, seed, kernel, cases, all_configs, operator)
    request = replace(request, explore=explore, examples=examples, precision=precision, build=build)
    run = partial(check_isolated, timeout=timeout, sanitized=sanitize, jobs=jobs)
    batch_targets = batch.targets_in(target)
    if watch and (json or batch_targets):
        raise ValueError("--watch shows one target on the terminal, so it takes neither --json nor a batch")
    if watch:
        _watch(request, run, process_count(request, jobs), details)
    if batch_targets:
        _batch(request, batch_targets, device, partial(run, jobs=jobs or 1), json)
    with Console(stderr=True).status("Starting") as status:

        def progress(event: Event) -> None:
            if isinstance(event, Started):
                status.update(Text(f"{event.blame.operator} {event.kernel} {event.blame.dtype}"))

        try:
            result = run(request, progress=progress)
            exit_status = 0 if result.ok else 1
        except Interrupted as stop:
            result, exit_status = stop.result, 128 + signal.SIGINT
    if json:
        print_json(result)
    else:
        show(console, render(result, details))
    raise typer.Exit(exit_status)


def _watch(request: Request, run: Callable[..., Result], processes: int, details: bool) -> NoReturn:
    workers = checking_workers(request.device)
    last: list[Failure] = []

    def attempt(say: Say) -> None:
        said: set[bool] = set()  # whether each verdict so far was a failure

        def progress(event: Event) -> None:
            if isinstance(event, Finished) and any(each.telling or each.failed for each in event.summaries):
                news = f"fails: {event.failures[0]}" if event.failures else "passes its first case"
                if not any(said) and bool(event.failures) not in said:
                    said.add(bool(event.failures))
                    say(news)

        for failure in last:
            with suppress(ValueError):  # The case may not suit the new version.
                result = run(repeating(request, failure), workers=workers, sanitized=False)
                said.add(not result.ok)
                say(f"still fails: {result.failures[0]}" if result.failures else "passes its last failure")
        result = run(request, progress=progress, workers=workers)
        last[:] = [failure for failure in result.failures if failure.case][:1]
        show(console, render(result, details))

    named = [request.target, request.like, request.examples, *request.build.include_paths]
    watch_sources(named, workers, processes + 1, attempt)


def _batch(
    request: Request, targets: list[str], device: str | None, run: Callable[..., Result], json: bool
) -> NoReturn:
    def check_one(target: str, place: str, workers: Workers) -> Result:
        workers.prepare(2)  # The next target's process starts meanwhile.
        like = batch.paired(request.like, request.target, target)
        return run(replace(request, target=target, like=like, device=place), workers=workers)

    names = {os.path.relpath(target, request.target): target for target in targets}
    entries = batch.run_batch(names, device, checking_workers, check_one)
    if json:
        print_json({"version": batch.FORMAT_VERSION, "ok": all(x.ok for x in entries), "targets": entries})
    else:
        failures = [f"\n{x.name}: {x.result.failures[0]}" for x in entries if not x.ok and not x.error]
        show(console, [batch.summary(entries), "", _rows(entries), *failures, *batch.errors(entries)])
    raise typer.Exit(0 if all(entry.ok for entry in entries) else 1)


def _rows(entries: list[batch.Entry]) -> Rows:
    rows = []
    for entry in entries:
        summaries, failures = (entry.result.summaries, entry.result.failures) if not entry.error else ([], [])
        kinds = ", ".join(dict.fromkeys(failure.kind for failure in failures))
        counts = (sum(getattr(each, name) for each in summaries) for name in ("checked", "explored"))
        outcome = "passed" if entry.ok else kinds or "couldn't run"
        rows.append([entry.name, outcome, *map(str, counts), f"{entry.seconds:.1f}"])
    failed = [index for index, entry in enumerate(entries) if not entry.ok]
    return Rows(["Target", "Verdict", ">Checked", ">Explored", ">Seconds"], rows, failed)
