"""Has the code that Inductor generates call our operators itself.

The way through PyTorch's dispatcher and back into Python takes several times as long as the engine does, and
a model with many small layers is bound by that.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.scheduler import BaseSchedulerNode
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from opsmith._torch import inheritance
from opsmith._torch.library import registered, registered_as


class _Callables:
    """Finds them by name, since code from Inductor's cache comes with no other word."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        entry = registered(name)
        engine = entry.operator.call_directly

        def call(*packed: Any, **named: Any) -> Any:
            if torch._C._len_torch_dispatch_stack():  # a mode, such as that of `use`
                return entry.overload(*packed, **named)
            if named:
                packed += tuple(map(named.get, entry.signature.schema_names[len(packed) :]))
            if ordered := entry.signature.in_declared_order(packed):
                try:
                    return inheritance.call(engine, *ordered)
                except ValueError:  # `run` mends a misaligned tensor, or else raises it again
                    pass
            return entry.run(entry.signature.unpack(packed))

        setattr(self, name, call)
        return call


extern_kernels.opsmith = _Callables()  # type: ignore[attr-defined]


def shorten(steps: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    """A loaded operator keeps the long way, which tells its versions apart."""
    if V.graph.cpp_wrapper or V.graph.fx_wrapper:
        return steps
    for kernel in (step.node for step in steps):
        if (
            isinstance(kernel, ir.FallbackKernel)
            and (entry := registered_as(kernel.op_overload))
            and entry.built_in
        ):
            kernel.set_python_kernel_name(f"extern_kernels.opsmith.{entry.name}")
    return steps
