import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from opsmith._cli import options
from opsmith._cli.compiling import compiling
from opsmith._cli.options import console, print_json
from opsmith._cli.profiled_call import Call
from opsmith._harness.foreign.listing import is_answer
from opsmith._harness.tables import Facts, show, text
from opsmith._harness.targets import built, is_function, resolve
from opsmith._jit.options import BuildOptions
from opsmith._jit.recipe import is_loadable
from opsmith._runtime.native import core
from opsmith._tools.profile import FORMAT_VERSION, CannotProfile, Launch, profile_command

# A row is shown if the GPU reported all of its figures.
_ROWS = {
    "compute": "{compute_percent:.0f}% of peak",
    "tensor cores": "{tensor_core_percent:.0f}% of peak",
    "DRAM": "{dram_percent:.0f}% of peak",
    "L2": "{l2_percent:.0f}% of peak, {l2_hit_percent:.0f}% hits",
    "L1 and shared": "{l1_and_shared_percent:.0f}% of peak, {shared_bank_conflicts:,.0f} bank conflicts",
    "local memory": "{local_load_sectors:,.0f} sectors loaded, {local_store_sectors:,.0f} stored",
    "occupancy": "{achieved_occupancy_percent:.0f}% of a possible {theoretical_occupancy_percent:.0f}%",
    "resources": "{registers:.0f} registers, {waves:.2f} waves",
}


@compiling
def profile(
    target: Annotated[
        str,
        typer.Argument(
            help="An operator or its path, a function as `check` takes one, a Python script, or a program.",
            show_default=False,
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="A script's or program's own arguments, after --.", show_default=False),
    ] = None,
    kernel: options.KernelOrFunction = None,
    shape: Annotated[
        str | None, typer.Option(help="The call, as for `check`. Default: the first benchmark or example.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="The dtype of the call.")] = None,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    seed: options.Seed = 0,
    like: options.Like = None,
    examples: options.Examples = None,
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Run Nsight Compute on one kernel, and print the few figures that say what bounds it."""
    program = None if like else _program(target)
    function = not program and is_function(target, like)
    if examples and not function:
        raise ValueError(f"--examples is for a function, as in FILE.py:FUNCTION, but the target is {target}")
    if program:
        build.expect_none(target)
        launches = profile_command([*program, *(arguments or [])], function=kernel, from_start=True)
    else:
        if not device.startswith("cuda"):
            raise ValueError(f"--device is {device!r}; only cuda or cuda:N can be profiled")
        if arguments:
            raise ValueError(f"got {arguments[0]!r}, but only a script or a program takes it: give --shape")
        if not function:
            resolve(built(target, build))
        if not core.gpus():
            raise CannotProfile(f"can't profile: {core.why_no_gpu()}. `opsmith inspect` needs no GPU")
        call = Call(target, shape, dtype, kernel, device, seed, like, examples, build.keywords())
        launches = profile_command(call.command(), function=kernel if function else None, from_start=False)

    if json:
        print_json({"version": FORMAT_VERSION, "target": target, "launches": launches})
        return
    show(console, [text(launches[0].name, "bold"), Facts(_rows(launches))])


def _program(target: str) -> list[str] | None:
    path = Path(target).absolute()
    if not path.is_file() or is_loadable(path):
        return None
    if path.suffix == ".py":
        return None if is_answer(path) else [sys.executable, str(path)]
    if is_function(target, None):
        return None
    if not os.access(path, os.X_OK):
        raise ValueError(f"{target} can't be run; `opsmith inspect` reads listings and cubins")
    return [str(path)]


def _rows(launches: list[Launch]) -> Iterator[tuple[str, str]]:
    longest, *others = launches
    yield "bound by", longest.bound_by
    yield "time", f"{_time(longest)}, with cold caches; grid {longest.grid}, block {longest.block}"
    for label, template in _ROWS.items():
        if all(name in longest.figures for name in re.findall(r"\{(\w+)", template)):
            yield label, template.format_map(longest.figures)
    if stalls := list(longest.stalls.items())[:3]:
        yield "warps wait for", ", ".join(f"{reason} ({cycles:.1f} cycles)" for reason, cycles in stalls)
    shown = {longest.name}
    for other in others:
        if other.name not in shown:
            shown.add(other.name)
            yield "also ran", f"{other.name[:100]}: {_time(other)}"


def _time(launch: Launch) -> str:
    return f"{launch.figures['nanoseconds'] / 1000:,.1f} µs" if "nanoseconds" in launch.figures else "unknown"
