import json as json_text
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opsmith._cli import options
from opsmith._cli.options import console, leave_stdout_to, print_json
from opsmith._harness import workload_file
from opsmith._harness.bench import bench, records
from opsmith._harness.check.isolate import check_isolated
from opsmith._harness.check.request import Request
from opsmith._harness.tables import show, text
from opsmith._harness.targets import source_of
from opsmith._runtime.machine import device_of
from opsmith._tools import inspect
from opsmith._tools.report import FORMAT_VERSION, Report

_HANG_SECONDS = 30
#: The check runs in a process of its own, but timing runs in this one, which these would end.
_DANGEROUS = ("crash", "hang", "out-of-bounds-write")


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
) -> None:
    """Check an operator, time it against its peers, and read its machine code."""
    if html:
        from opsmith._tools.report import page

        leave_stdout_to(output := page.output(html), context)
    device, speed = device_of(device), records.read(from_record) if from_record else None
    if workloads:  # A mistake in the file shouldn't wait for the check to end.
        workload_file.read(workloads, group or ())
    with Console(stderr=True).status("Checking") as status:
        request = Request(target, None, device, dtype or None, seed, kernel, shape or None)
        found = Report(target, check_isolated(request, _HANG_SECONDS, lambda _: None), speed)
        found.built_in = not source_of(target)
        if details or html or json or not found.built_in:
            status.update("Reading the machine code")
            try:
                found.code = inspect.inspect(target, kernel=kernel and kernel.partition(":")[0])
            except FileNotFoundError as missing_tool:
                found.omitted["code"] = f"The machine code wasn't read: {missing_tool}"
    danger = next((failure for failure in found.accuracy.failures if failure.kind in _DANGEROUS), None)
    if not speed and danger:
        found.omitted["speed"] = f"Nothing was timed, since {danger.kernel} failed the check: {danger.kind}."
    elif not speed:
        with Console(stderr=True).status("Timing"):
            found.speed = bench(
                target,
                kernel=kernel or (),
                workloads=workloads,
                shapes=() if workloads else shape or (),
                groups=group or (),
                dtypes=dtype or (),
                device=device,
                compile=compile,
                seed=seed,
            )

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
