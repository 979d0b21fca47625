import signal
from dataclasses import replace
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.text import Text

from opsmith._cli import options
from opsmith._cli.compiling import compiling
from opsmith._cli.options import console, print_json, with_matrices
from opsmith._harness.check.isolate import Interrupted, check_isolated
from opsmith._harness.check.render import render
from opsmith._harness.check.request import Request, Started
from opsmith._harness.tables import show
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
    precision: Annotated[
        Literal["highest", "tf32", "fp16"] | None, typer.Option(help="The precision that every case allows.")
    ] = None,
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
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Test kernels against PyTorch."""
    device = device_of(device) if device is not None or sanitize else ""
    cases = with_matrices(shape, matrix, widths=(1, 33, 64)) or None
    request = Request(target, like, device, dtype or None, seed, kernel, cases, all_configs, operator)
    request = replace(request, explore=explore, examples=examples, precision=precision, build=build)
    with Console(stderr=True).status("Starting") as status:

        def progress(started: Started) -> None:
            status.update(Text(f"{started.blame.operator} {started.kernel} {started.blame.dtype}"))

        try:
            result = check_isolated(request, timeout, progress, sanitized=sanitize, jobs=jobs)
            exit_status = 0 if result.ok else 1
        except Interrupted as stop:
            result, exit_status = stop.result, 128 + signal.SIGINT
    if json:
        print_json(result)
    else:
        show(console, render(result, details))
    raise typer.Exit(exit_status)
