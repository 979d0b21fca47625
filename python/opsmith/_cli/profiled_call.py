"""The program that Nsight Compute runs for an operator: one call on generated inputs, after a warm-up."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial

from opsmith._harness.subjects import KernelSubject
from opsmith._harness.targets import workloads_of
from opsmith._runtime.native import core
from opsmith._runtime.operators import operator_of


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
        shapes, dtypes = ([each] if each else [] for each in (self.shape, self.dtype))
        if not (workloads := workloads_of(self.target, self.device, shapes, dtypes)):
            raise ValueError(f"{self.target} has no case for {self.device}: give a --shape")
        operator = operator_of(workloads[0].operator)
        arguments = workloads[0].arguments(self.device, self.seed)
        # A path that adds a kernel to a built-in operator stands for that kernel.
        added = (kernel.name for kernel in operator.kernels() if kernel.source and not operator.source)
        subject = KernelSubject(operator.name, operator, self.kernel or next(added, None))
        return partial(subject.bind(arguments), arguments)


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
