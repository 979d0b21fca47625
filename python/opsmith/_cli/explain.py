import typer

from opsmith._cli.options import (
    DeviceOption,
    DtypeOption,
    JsonOption,
    KernelOption,
    MatrixOption,
    ShapeOption,
    Target,
    console,
    print_json,
    with_matrices,
)
from opsmith._harness import targets
from opsmith._harness.cases import chosen_cases
from opsmith._runtime import explain as _explain
from opsmith._runtime.machine import device_of


def explain(
    target: Target,
    shape: ShapeOption = None,
    matrix: MatrixOption = None,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    kernel: KernelOption = None,
    json: JsonOption = False,
) -> None:
    """Say what a call would run and why, and why each other kernel declines."""
    device = device_of(device)
    explanations = []
    for operator in targets.resolve(target):
        # As `check` and `bench` do, and unlike a call that follows PyTorch's settings.
        precision = {p["name"]: "highest" for p in operator.parameters if p["kind"] == "precision"}
        for case in chosen_cases(operator, with_matrices(shape, matrix), dtype, device):
            arguments = precision | case._unfilled(case.dtypes[0], device)
            explanations.append(_explain.explain(operator, **arguments, kernel=kernel))
    if json:
        print_json(explanations)
    else:
        console.print("\n\n".join(map(repr, explanations)), soft_wrap=True)
    raise typer.Exit(0 if all(explanation.plan for explanation in explanations) else 1)
