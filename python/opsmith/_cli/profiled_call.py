"""The program that Nsight Compute runs for an operator: one call on generated inputs, after a warm-up."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass

from opsmith._harness.cases import chosen_cases
from opsmith._harness.targets import resolve
from opsmith._runtime.native import core


@dataclass(frozen=True)
class Call:
    target: str
    shape: str | None
    dtype: str | None
    kernel: str | None
    device: str
    seed: int

    def command(self) -> list[str]:
        program = "import sys; from opsmith._cli.profiled_call import main; main(sys.argv[1])"
        return [sys.executable, "-P", "-c", program, json.dumps(asdict(self))]

    def prepare(self) -> Callable[[], object]:
        operator = resolve(self.target)[0]
        shapes, dtypes = ([each] if each else None for each in (self.shape, self.dtype))
        if not (cases := chosen_cases(operator, shapes, dtypes, self.device)):
            raise ValueError(f"{operator.name} has no case for {self.device}: give a --shape")
        arguments = cases[0].arguments(cases[0].dtypes[0], self.device, self.seed)
        # A path that adds a kernel to a built-in operator stands for that kernel.
        added = [kernel.name for kernel in operator.kernels() if kernel.source and not operator.source]
        kernel = self.kernel or next(iter(added), None)
        return lambda: core.Function(operator)(**arguments, kernel=kernel)


def main(request: str) -> None:
    import torch

    call = Call(**json.loads(request))
    try:
        run = call.prepare()
        run()
    except (ValueError, TypeError, OSError, core.Unsupported) as error:
        sys.exit(str(error))
    torch.cuda.synchronize(call.device)
    with torch.cuda.device(call.device), torch.cuda.profiler.profile():
        run()
        torch.cuda.synchronize()
