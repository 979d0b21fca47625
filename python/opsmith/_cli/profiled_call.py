"""The program that Nsight Compute runs for an operator or a function: one call, after a warm-up."""

import json
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from opsmith._harness.subjects import KernelSubject
from opsmith._harness.targets import built, is_function, workloads_of
from opsmith._jit.options import BuildOptions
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
    like: str | None = None
    examples: str | None = None
    build: dict[str, Any] = field(default_factory=dict)  #: the keywords of BuildOptions

    def command(self) -> list[str]:
        program = "import sys; from opsmith._cli.profiled_call import main; main(sys.argv[1])"
        return [sys.executable, "-P", "-c", program, json.dumps(asdict(self))]

    def prepare(self) -> Callable[[], object]:
        shapes, dtypes = ([each] if each else [] for each in (self.shape, self.dtype))
        build = BuildOptions(**self.build)
        if is_function(self.target, self.like):
            from opsmith._tools import calls  # This imports PyTorch.

            found = calls.find(self.target, self.like, self.examples, self.device, build)
            return calls.first_calls(found, shapes, dtypes, self.device, self.seed)[0]
        if not (workloads := workloads_of(built(self.target, build), self.device, shapes, dtypes)):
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
        run = torch.no_grad()(call.prepare())
        run()
    except (ValueError, TypeError, OSError, core.Unsupported) as error:
        sys.exit(str(error))
    torch.cuda.synchronize(call.device)
    with torch.cuda.device(call.device), torch.cuda.profiler.profile():
        run()
        torch.cuda.synchronize()
