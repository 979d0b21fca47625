import typer

from opsmith._cli import options
from opsmith._cli.compiling import compiling
from opsmith._cli.options import console, print_json, with_matrices
from opsmith._harness import targets
from opsmith._harness.subjects import KernelSubject
from opsmith._jit.options import BuildOptions
from opsmith._runtime import explain as _explain
from opsmith._runtime.machine import device_of
from opsmith._runtime.operators import operator_of
from opsmith._spec.operand import allocate


@compiling
def explain(
    target: options.Target,
    shape: options.Shape = None,
    matrix: options.Matrix = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    kernel: options.Kernel = None,
    json: options.Json = False,
    *,
    build: BuildOptions,
) -> None:
    """Say what a call would run and why, and why each other kernel declines."""
    device, loaded = device_of(device), targets.built(target, build)
    explanations = []
    for workload in targets.workloads_of(loaded, device, with_matrices(shape, matrix), dtype or ()):
        operator, case = operator_of(workload.operator), workload.case
        tensors = {name: allocate(x, workload.dtype, device) for name, x in case._operands().items()}
        arguments = case._bind(tensors)
        options = KernelSubject(operator.name, operator, kernel).options(arguments)
        explanations.append(_explain.explain(operator, **arguments, **options))
    if json:
        print_json(explanations)
    else:
        console.print("\n\n".join(map(repr, explanations)), soft_wrap=True)
    raise typer.Exit(0 if all(explanation.plan for explanation in explanations) else 1)
