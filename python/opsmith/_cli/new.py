import enum
import keyword
import shlex
from pathlib import Path
from typing import Annotated

import typer

from opsmith._jit.recipe import SOURCE_SUFFIXES
from opsmith._runtime.native import core

_TEMPLATES = Path(__file__).parents[1] / "_tools/templates"
_PLACEHOLDER = "my_op"


class Template(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    cute = "cute"
    cutlass = "cutlass"
    cudnn = "cudnn"
    cudnn_frontend = "cudnn-frontend"


def new(
    name: Annotated[Path, typer.Argument(help="The folder to make. Its last part names the operator.")],
    template: Annotated[
        Template | None,
        typer.Option("--template", help="What the kernel uses.", show_default="cuda, or cpu with no GPU"),
    ] = None,
) -> None:
    """Write a small operator that builds and passes its check: a C++ file, and a spec in Python."""
    _expect_free_name(name.name)
    template = template or (Template.cuda if core.gpus() else Template.cpu)
    if (place := name.resolve()).exists() and not (place.is_dir() and not any(place.iterdir())):
        raise FileExistsError(f"{name} already exists, and was left as it is: choose another name")
    name.mkdir(parents=True, exist_ok=True)
    for original in sorted((_TEMPLATES / template.name).iterdir()):
        if original.suffix in (*SOURCE_SUFFIXES, ".py"):
            file = name / original.name.replace(_PLACEHOLDER, name.name)
            file.write_bytes(original.read_bytes().replace(_PLACEHOLDER.encode(), name.name.encode()))
            print(f"wrote {file}")
    print(f"next: opsmith check {shlex.quote(str(name))}")
    if template != Template.cpu and not core.gpus():
        print("It builds here, but needs a GPU to run. The cpu template doesn't.")


def _expect_free_name(name: str) -> None:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(
            f"{name!r} can't name an operator: use ASCII letters, digits and underscores, "
            "with no digit first, and no Python keyword"
        )
    if any(operator.name == name and not operator.source for operator in core.operators()):
        raise ValueError(f"{name} is one of Opsmith's own operators: choose another name")
