import json as json_text
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opsmith._cli import options, users_output
from opsmith._cli.compiling import compiling
from opsmith._cli.options import console, leave_stdout_to, print_json
from opsmith._harness import workload_file
from opsmith._harness.bench import records
from opsmith._harness.check.isolate import check_isolated
from opsmith._harness.check.request import Request
from opsmith._harness.tables import show, text
from opsmith._harness.targets import is_function, source_of
from opsmith._jit.options import BuildOptions
from opsmith._runtime.machine import device_of
from opsmith._tools import inspect
from opsmith._tools.report import FORMAT_VERSION, Report

_HANG_SECONDS = 30
#: The check runs in a process of its own, but the rest runs in this one, which these would end.
_DANGEROUS = ("crash", "hang", "out-of-bounds-write")


@compiling
def report(
    context: typer.Context,
    target: options.Target,
    html: Annotated[
        Path | None, typer.Option(help="Also write one self-contained page to this file.")
    ] = None,
    device: options.Device = None,
    kernel: options.Kernel = None,
    dtype: options.Dtype = None,
    shape: options.Shape = None,
    seed: options.Seed = 0,
    like: options.Like = None,
    examples: options.Examples = None,
    precision: options.Precision = None,
    workloads: options.Workloads = None,
    group: options.Group = None,
    compile: options.Compile = None,
    from_record: Annotated[
        Path | None, typer.Option(help="Take the times from this record of `bench`, and time nothing.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also print every kernel, dtype, peer and finding.")
    ] = False,
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Check an operator or a function, time it against its peers, and read its machine code."""
    if html:
        from opsmith._tools.report import page

        leave_stdout_to(output := page.output(html), context)
    device, speed = device_of(device), records.read(from_record) if from_record else None
    if workloads:  # A mistake in the file shouldn't wait for the check to end.
        workload_file.read(workloads, group or ())
    request = Request(target, like, device, dtype or None, seed, kernel, shape or None)
    request = replace(request, examples=examples, precision=precision, build=build)
    with Console(stderr=True).status("Checking"):
        found = Report(target, check_isolated(request, _HANG_SECONDS), speed)
    function = is_function(target, like)
    found.built_in = not function and not source_of(target)
    danger = next((failure for failure in found.accuracy.failures if failure.kind in _DANGEROUS), None)
    why = danger and f"since {danger.kernel} failed the check: {danger.kind}."
    if not speed and danger:
        found.omitted["speed"] = f"Nothing was timed, {why}"
    elif not speed:
        from opsmith._harness.bench.session import Session

        with users_output.on_stderr(), Console(stderr=True).status("Timing"):
            found.speed = Session(
                target,
                kernel=[kernel] if kernel else (),
                workloads=workloads,
                shapes=() if workloads else shape or (),
                groups=group or (),
                dtypes=dtype or (),
                device=device,
                compile=compile,
                seed=seed,
                like=like,
                examples=examples,
                precision=precision,
                build=build,
            ).run()
    if function and danger:
        found.omitted["code"] = f"The machine code wasn't read, {why}"
    elif details or html or json or not found.built_in:
        # This follows the timing, so that Triton's autotuners launch only their winners.
        with users_output.on_stderr(), Console(stderr=True).status("Reading the machine code"):
            _read_code(found, request)

    if html:
        output.write_text(page.render(found))
    if json:
        times = found.speed and json_text.loads(records.to_json(found.speed))
        print_json({"version": FORMAT_VERSION, "ok": found.ok, **vars(found), "speed": times})
    else:
        hint = text("\n--details shows every kernel, dtype and peer, and the machine code.", "dim")
        rest = found.details(every_implementation=not workloads and not from_record) if details else [hint]
        show(console, [*found.summary(), *rest])
    raise typer.Exit(0 if found.ok else 1)


def _read_code(found: Report, request: Request) -> None:
    """A missing tool, or a function that raises, mustn't cost the results so far."""
    keywords = request.build.keywords()
    if is_function(request.target, request.like):
        keywords |= {"like": request.like, "examples": request.examples, "device": request.device}
        keywords |= {"shapes": request.cases or (), "dtypes": request.dtypes or ()}
    kernel = request.kernel and request.kernel.partition(":")[0]
    try:
        found.code = inspect.inspect(request.target, kernel=kernel, **keywords)
    except (FileNotFoundError, ValueError) as error:
        found.omitted["code"] = f"The machine code wasn't read: {error}"
