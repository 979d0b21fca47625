from typing import Annotated

import typer
from rich.table import Column, Table

from opsmith._cli.options import JsonOption, console, print_json
from opsmith._runtime import machine
from opsmith._runtime.native import PACKAGE_FOLDER


def doctor(
    json: JsonOption = False,
    prefix: Annotated[
        bool, typer.Option("--prefix", help="Print only the folder for CMAKE_PREFIX_PATH.")
    ] = False,
) -> None:
    """Say which GPU, libraries and compiler were found, and how to get what is missing."""
    if prefix:
        print(PACKAGE_FOLDER)
        return
    components = [*machine.gpus(), *machine.libraries(), *machine.tools()]
    if json:
        print_json(components)
        return
    table = Table("Component", "Found", Column("Detail", overflow="fold"), box=None)
    for component in components:
        table.add_row(
            component.name,
            component.version or "missing",
            component.detail,
            style=None if component.version else "yellow",
        )
    console.print(table)
