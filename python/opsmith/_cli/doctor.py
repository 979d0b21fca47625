from typing import Annotated

import typer

from opsmith._cli import options
from opsmith._cli.options import console, print_json
from opsmith._harness.tables import Rows, show
from opsmith._runtime import machine
from opsmith._runtime.native import PACKAGE_FOLDER


def doctor(
    json: options.Json = False,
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
    rows = [(each.name, each.version or "missing", each.detail) for each in components]
    missing = [index for index, each in enumerate(components) if not each.version]
    show(console, [Rows(["Component", "Found", "Detail"], rows, missing)])
