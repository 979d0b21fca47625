from pathlib import Path
from typing import Annotated

import typer

from opsmith._cli import options
from opsmith._cli.compiling import compiling
from opsmith._cli.options import print_json
from opsmith._jit.options import BuildOptions
from opsmith._jit.wheel import build_wheel


@compiling
def build(
    path: Annotated[Path, typer.Argument(help="A folder or a file, as `opsmith.load` takes.")],
    name: Annotated[str | None, typer.Option(help="The package's name. Default: the path's.")] = None,
    version: Annotated[str, typer.Option(help="The package's version.")] = "0.1.0",
    out: Annotated[Path, typer.Option(help="The folder for the wheel.")] = Path("dist"),
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Make a wheel of your operators and their tuned winners, which runs with no compiler."""
    wheel = build_wheel(path, out, name, version, **build.keywords())
    if json:
        print_json(wheel)
        return
    print(f"wrote {wheel.path}")
    print(f"`import {wheel.package}` gives {', '.join(wheel.operators)}")
    advice = "" if wheel.winners else ": run `opsmith tune` on this version of the source first to ship some"
    print(f"it holds {wheel.winners} tuning result(s){advice}")
