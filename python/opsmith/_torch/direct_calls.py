"""Has the code that Inductor generates call our operators itself.

The way through PyTorch's dispatcher and back into Python takes several times as long as the engine does, and
a model with many small layers is bound by that.
"""

from collections.abc import Callable
from typing import Any

from opsmith._torch import compat, modes
from opsmith._torch.library import registered, registered_as


class _Callables:
    """Finds them by name, since that is all that code from Inductor's cache comes with."""

    def __init__(self, *, saving: bool) -> None:
        self._saving = saving

    def __getattr__(self, name: str) -> Callable[..., Any]:
        entry = registered(name)
        entry = entry.saving if self._saving and entry.saving else entry
        signature = entry.signature
        count = signature.slots.index("kernel")

        def call(*packed: Any, **named: Any) -> Any:
            if compat.dispatch_mode_count():  # a mode, such as that of `use`
                return entry.overload(*packed, **named)
            if named:
                packed += tuple(map(named.get, signature.schema_names[len(packed) :]))
            if not (signature.prepared or any(packed[count:])):  # The slots are then the parameters.
                try:
                    return modes.call_in_inherited(entry.function, *packed[:count], **entry.requests)
                except ValueError:  # `run` mends a misaligned tensor, or else raises it again
                    pass
            return entry.run(signature.unpack(packed))

        setattr(self, name, call)
        return call


compat.extern_kernels.opsmith = _Callables(saving=False)
compat.extern_kernels.opsmith_saving = _Callables(saving=True)


def shorten(steps: list[Any]) -> list[Any]:
    """A loaded operator keeps the long way, which tells its versions apart."""
    graph = compat.inductor_state.graph
    if graph.cpp_wrapper or graph.fx_wrapper:
        return steps
    for kernel in (step.node for step in steps):
        entry = registered_as(kernel.op_overload) if isinstance(kernel, compat.FallbackKernel) else None
        if entry and entry.built_in:
            kernel.set_python_kernel_name(f"extern_kernels.opsmith{'_saving' * entry.saves}.{entry.name}")
    return steps
