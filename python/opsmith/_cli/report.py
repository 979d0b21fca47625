import json as json_text
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from opsmith._cli.bench import run_with_progress
from opsmith._cli.options import (
    CompileOption,
    DeviceOption,
    DtypeOption,
    GroupOption,
    JsonOption,
    KernelOption,
    SeedOption,
    ShapeOption,
    Target,
    WorkloadsOption,
    console,
    leave_stdout_to,
    print_json,
)
from opsmith._harness import workload_file
from opsmith._harness.bench import records, tables
from opsmith._harness.check.isolate import check_isolated
from opsmith._harness.check.render import print_result
from opsmith._harness.check.request import Request as CheckRequest
from opsmith._runtime.machine import device_of
from opsmith._tools import inspect
from opsmith._tools.report import FORMAT_VERSION, Report, code_rows, faults_in

_HANG_SECONDS = 30
#: The check runs in a process of its own, but timing runs in this one, which these would end.
_DANGEROUS = ("crash", "hang", "out-of-bounds-write")


def report(
    context: typer.Context,
    target: Target,
    html: Annotated[
        Path | None, typer.Option(help="Also write one self-contained page to this file.")
    ] = None,
    device: DeviceOption = None,
    kernel: KernelOption = None,
    dtype: DtypeOption = None,
    shape: ShapeOption = None,
    seed: SeedOption = None,
    workloads: WorkloadsOption = None,
    group: GroupOption = None,
    compile: CompileOption = None,
    from_record: Annotated[
        Path | None, typer.Option(help="Take the times from this record of `bench`, and time nothing.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Check an operator, time it against its peers, and read its machine code."""
    if html:
        from opsmith._tools.report import page

        leave_stdout_to(output := page.output(html), context)
    device, speed = device_of(device), records.read(from_record) if from_record else None
    if workloads:  # a mistake in the file shouldn't wait for the check to end
        workload_file.read(workloads, group or ())
    with Console(stderr=True).status("Checking") as status:
        request = CheckRequest(target, None, device, dtype or None, seed or 0, kernel, shape or None)
        found = Report(target, check_isolated(request, _HANG_SECONDS, lambda _: None), speed)
        status.update("Reading the machine code")
        try:
            found.code = inspect.inspect(target, kernel=kernel and kernel.partition(":")[0])
        except FileNotFoundError as missing_tool:
            found.omitted["code"] = f"The machine code wasn't read: {missing_tool}"
    if not json:
        console.rule(Text("Accuracy"))
        print_result(console, found.accuracy)
    danger = next((failure for failure in found.accuracy.failures if failure.kind in _DANGEROUS), None)
    if not speed and danger:
        found.omitted["speed"] = f"Nothing was timed, since {danger.kernel} failed the check: {danger.kind}."
    elif not speed:
        from opsmith._harness.bench.session import Request, Session

        session = Session(
            Request(
                target,
                kernel=[kernel] if kernel else (),
                workloads=workloads,
                groups=group or (),
                shapes=() if workloads else shape or (),
                dtypes=dtype or (),
                device=device,
                compile=compile,
                seed=seed or 0,
            )
        )
        run_with_progress(session)
        found.speed = session.record

    if html:
        output.write_text(page.render(found))
    if json:
        times = found.speed and json_text.loads(records.to_json(found.speed))
        print_json({"version": FORMAT_VERSION, "ok": found.ok, **vars(found), "speed": times})
    else:
        _print_speed_and_code(found, detailed=not workloads and not from_record)
    raise typer.Exit(0 if found.ok else 1)


def _print_speed_and_code(found: Report, detailed: bool) -> None:
    console.rule(Text("Speed"))
    tables.show(console, tables.parts(found.speed, detailed) if found.speed else [found.omitted["speed"]])

    console.rule(Text("Machine code"))
    if not (code := found.code):
        console.print(found.omitted["code"])
        return
    tables.show(console, [*([code_rows(code).table()] if code.kernels else []), *code.notes])
    for fault in faults_in(code):
        tables.show(console, [f"\n{fault.title}", f"  {fault.example.summary}", f"  {fault.example.remedy}"])
    if code.findings:
        console.print("\n`opsmith inspect` shows the instructions behind each finding.")
