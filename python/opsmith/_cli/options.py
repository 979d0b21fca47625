"""The options that commands share, and their output."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console

from opsmith._runtime.outputs import Output
from opsmith.sparse._described import as_shape_text

Target = Annotated[str, typer.Argument(help="An operator's name, or the path of one.", show_default=False)]
Device = Annotated[
    str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")
]
Kernel = Annotated[str | None, typer.Option("--kernel", help="Only this kernel or family.")]
KernelOrFunction = Annotated[
    str | None, typer.Option(help="An operator's kernel or family; elsewhere, part of a function's name.")
]
Dtype = Annotated[list[str] | None, typer.Option("--dtype", help="Only this dtype. May be repeated.")]
Shape = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="One call: the inputs' shapes in order (4x128x32,32x128), or arguments by name "
        "(a=64x32:transposed,b=32x16,precision=tf32), or MxKxN for a product. May be repeated.",
    ),
]
Matrix = Annotated[
    list[str] | None,
    typer.Option(
        "--matrix",
        help="A sparse operator's matrix: a file, or generated:nodes=N:edges=E:max_degree=D. --shape then "
        "gives the dense width. May be repeated.",
    ),
]
Workloads = Annotated[
    Path | None, typer.Option("--workloads", help="Take the target's cases from this workload file.")
]
Group = Annotated[
    list[str] | None,
    typer.Option("--group", help="Only this group of the file: a name, prefix or glob. May be repeated."),
]
Compile = Annotated[
    bool | None,
    typer.Option("--compile/--no-compile", help="Time torch.compile on fused cases. Default: on a GPU."),
]
Seed = Annotated[int, typer.Option("--seed", min=0, help="The seed of the generated data.")]
Like = Annotated[
    str | None,
    typer.Option(help="What FILE.py:FUNCTION computes: an operator, or FILE.py:NAME of a reference or spec."),
]
Examples = Annotated[str | None, typer.Option(help="FILE.py:NAME of a list of calls, for a plain reference.")]
Precision = Annotated[
    Literal["highest", "tf32", "fp16"] | None, typer.Option(help="The precision that every case allows.")
]
Watch = Annotated[bool, typer.Option("--watch", help="Stay, and run again whenever a source is saved.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead.")]

# Markup is off so that names from users, and shapes such as [4,8], stay text.
console = Console(markup=False, highlight=False, emoji=False)


def with_matrices(
    shapes: list[str] | None, matrices: list[str] | None, widths: Sequence[int] = (32, 64, 128, 256, 512)
) -> list[str]:
    """Pairs each --shape, or else each of these widths, with each --matrix."""
    if not matrices:
        return shapes or []
    return [f"matrix={as_shape_text(matrix)},{shape}" for matrix in matrices for shape in shapes or widths]


def leave_stdout_to(output: Output | None, context: typer.Context) -> None:
    """If the output is /dev/stdout, all else that the command prints goes to standard error."""
    if output and output.is_stdout:
        context.with_resource(contextlib.redirect_stdout(sys.stderr))


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2, default=dataclasses.asdict))
