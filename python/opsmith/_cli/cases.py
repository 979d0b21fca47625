"""--shape, --dtype and --device, for any operator. PyTorch is imported only once a case is asked for."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from opsmith._machine import device_of
from opsmith._native import core

if TYPE_CHECKING:
    from opsmith.spec import Case, Spec

ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="One call: the inputs' shapes in order (4x128x32,32x128), or arguments by name "
        "(a=64x32:transposed,b=32x16,precision=tf32), or MxKxN for a product. May be repeated.",
    ),
]


def given_cases(operator: core.Operator, shapes: Sequence[str] | None) -> list["Case"]:
    """A case for each --shape. The operator needn't have a spec."""
    from opsmith._shapes import parse_case

    return [parse_case(text, operator, _spec_if_any(operator)) for text in shapes or ()]


def chosen_cases(
    operator: core.Operator, shapes: Sequence[str] | None, dtypes: Sequence[str] | None, device: str | None
) -> list["Case"]:
    """The calls that a command should make, each with its one dtype in `case.dtypes[0]`.

    Without --shape they are the spec's benchmarks, or else its largest case. Without --dtype each takes the
    first dtype that it names, or else the spec's first.
    """
    from opsmith._specs import spec_of

    device = device_of(device)
    spec = _spec_if_any(operator) if shapes else spec_of(operator)
    cases = given_cases(operator, shapes)
    if spec and not cases:
        cases = [case for case in spec.benchmarks if device.startswith(case.device or "")]
        here = [case for case in spec.cases if device.startswith(case.device or "")]
        cases = cases or sorted(here, key=lambda case: case._elements())[-1:]
    usual = spec.dtypes if spec else ("float32",)
    return [case.only(dtype) for case in cases for dtype in dtypes or (case.dtypes or usual)[:1]]


def _spec_if_any(operator: core.Operator) -> "Spec | None":
    from opsmith._specs import spec_of, spec_path

    return None if operator.source and not spec_path(operator.source).is_file() else spec_of(operator)
