"""The calls that --shape, --dtype and --device stand for. PyTorch is imported only on demand."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opsmith._runtime.machine import device_of
from opsmith._runtime.native import core

if TYPE_CHECKING:
    from opsmith.spec import Case


def chosen_cases(
    operator: core.Operator,
    shapes: Sequence[str] | None,
    dtypes: Sequence[str] | None,
    device: str | None,
    source: str = "",
) -> list["Case"]:
    """The calls that a command should make, each with its one dtype in `case.dtypes[0]`.

    Without --shape they are the spec's benchmarks, or else its largest case. Without --dtype each takes the
    first dtype that it names, or else the spec's first. `source` is as for `spec_of`.
    """
    from opsmith._spec.discovery import spec_if_any, spec_of
    from opsmith._spec.parsing import parse_case

    device = device_of(device)
    spec = spec_if_any(operator, source) if shapes else spec_of(operator, source)
    cases = [parse_case(text, operator, spec) for text in shapes or ()]
    if spec and not cases:
        cases = [case for case in spec.benchmarks if device.startswith(case.device or "")]
        here = [case for case in spec.cases if device.startswith(case.device or "")]
        cases = cases or sorted(here, key=lambda case: case._elements())[-1:]
    usual = spec.dtypes if spec else ("float32",)
    return [case.only(dtype) for case in cases for dtype in dtypes or (case.dtypes or usual)[:1]]
