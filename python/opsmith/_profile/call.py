"""The program that Nsight Compute runs for an operator: one call on generated inputs, after a warm-up."""

import ctypes
import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from opsmith._inspect.targets import loaded_kernels
from opsmith._native import core
from opsmith._random import generate


@dataclass(frozen=True)
class Call:
    target: str
    shapes: list[list[int]]  #: one for each tensor, in the operator's order
    dtypes: list[str]  #: one for all tensors, or one for each
    arguments: dict[str, Any]
    kernel: str | None
    device: str
    seed: int

    def command(self) -> list[str]:
        program = "import sys; from opsmith._profile.call import main; main(sys.argv[1])"
        return [sys.executable, "-P", "-c", program, json.dumps(asdict(self))]

    def operator(self) -> core.Operator:
        """Raises unless the shapes and dtypes can be matched to its tensors."""
        operator = _operator_at(self.target)
        if any(parameter["kind"] == "prepared" for parameter in operator.parameters):
            raise ValueError(
                f"{operator.name} takes a sparse matrix: call it in a script, and profile the script"
            )
        inputs = _inputs(operator)
        required = [
            each["name"] for each in operator.parameters if each["name"] in inputs and each["required"]
        ]
        if not len(required) <= len(self.shapes) <= len(inputs):
            raise ValueError(
                f"{operator.name} needs a --shape, such as 4096x4096, "
                f"for each of {', '.join(required)}; got {len(self.shapes)}"
            )
        if len(self.dtypes) not in (1, len(self.shapes)):
            raise ValueError(
                f"got {len(self.dtypes)} --dtype for {len(self.shapes)} --shape; expected one, or one each"
            )
        return operator

    def prepare(self) -> Callable[[], object]:
        operator = self.operator()
        dtypes = self.dtypes * len(self.shapes) if len(self.dtypes) == 1 else self.dtypes
        tensors = {
            name: generate(
                shape,
                dtype,
                "normal" if "float" in dtype else "small_integers",
                seed=self.seed + index,
                device=self.device,
            )
            for index, (name, shape, dtype) in enumerate(
                zip(_inputs(operator), self.shapes, dtypes, strict=False)
            )
        }
        return lambda: operator(**tensors, **self.arguments, kernel=self.kernel)


def _inputs(operator: core.Operator) -> list[str]:
    return [parameter["name"] for parameter in operator.parameters if parameter["kind"] == "input"]


def _operator_at(target: str) -> core.Operator:
    if any(operator.name == target for operator in core.operators()) or not Path(target).exists():
        return core.find_operator(target)
    binaries = {kernel.binary for kernel in loaded_kernels(Path(target))}
    operators = [
        each for each in core.operators() if any(kernel.binary in binaries for kernel in each.kernels())
    ]
    if len(operators) != 1:
        raise ValueError(
            f"{target} has kernels for {len(operators)} operators: profile a script that calls one"
        )
    return operators[0]


def main(request: str) -> None:
    try:
        run = Call(**json.loads(request)).prepare()
        run()
    except (ValueError, TypeError, core.Unsupported) as error:
        sys.exit(str(error))
    runtime = ctypes.CDLL("libcudart.so.13")
    runtime.cudaDeviceSynchronize()
    runtime.cudaProfilerStart()
    run()
    runtime.cudaDeviceSynchronize()
    runtime.cudaProfilerStop()
