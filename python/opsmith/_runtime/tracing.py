"""What keeps `torch.jit.trace`, `make_fx` and `torch.export` from taking an input for a constant."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opsmith._runtime.native import core
from opsmith._torch import compat

_PROXY, _FAKE = compat.DispatchModeKey.PROXY, compat.DispatchModeKey.FAKE
#: The operators of TorchScript that read a number from a tensor, by the type that a schema asks for.
_READERS = {
    "SymInt": ("aten::Int", compat.JitInt.get()),
    "float": ("aten::Float", compat.JitFloat.get()),
    "Scalar": ("aten::ScalarImplicit", compat.JitNumber.get()),
}


def proxy_mode() -> Any:
    """The mode by which `make_fx` or `torch.export` is recording, if one is."""
    return compat.dispatch_mode(_PROXY) or compat.pre_dispatch_mode(_PROXY)


def is_recording() -> bool:
    return bool(compat.is_jit_tracing() or proxy_mode())


def varies(value: object) -> bool:
    """Whether it is a symbolic tensor: a variable of a trace, or wrapped by a `torch.func` transform."""
    if not isinstance(value, Tensor):
        return False
    if value.is_meta or compat.is_functorch_wrapped(value) or compat.is_fake(value):
        return True
    if compat.is_jit_tracing():
        return value.requires_grad or bool(compat.jit_value_of(value).node().kind() != "prim::Constant")
    return bool(core.is_traced() and (mode := proxy_mode()) and value in mode.tracer.tensor_tracker)


def is_plain(tensor: Tensor) -> bool:
    """Whether the engine can view its memory."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (
        tensor.is_meta or compat.is_functorch_wrapped(tensor) or compat.is_functional(tensor)
    )


def as_traced(tensor: Tensor) -> Tensor:
    """The stand-in that `torch.export` made for a parameter or buffer, or else the tensor itself.

    Export swaps those in a module, but a matrix still holds the real one, which would become a constant.
    """
    mode, fakes = proxy_mode(), compat.dispatch_mode(_FAKE)
    if not (mode and fakes) or varies(tensor):
        return tensor
    stand_in: Tensor | None = compat.fake_of(fakes, tensor)
    return stand_in if stand_in is not None and stand_in in mode.tracer.tensor_tracker else tensor


def as_tensor(array: Any) -> Tensor:
    """Any framework's array. It shares the memory, unless that is in an order which PyTorch can't view."""
    if isinstance(array, Tensor):
        return array
    view = core.Tensor.from_dlpack(array)
    return torch.from_dlpack(array.copy() if min(view.strides, default=0) < 0 else view)  # type: ignore[attr-defined]


def number_in(tensor: Tensor) -> Any:
    """The number that a tensor holds, or a symbol for it."""
    if (state := compat.jit_tracing_state()) is None:
        return tensor.item()
    compat.set_jit_tracing_state(None)
    try:
        return tensor.item()  # Without the tracer's warning, since `reconnect` mends the trace.
    finally:
        compat.set_jit_tracing_state(state)


def holds_varying(value: object) -> bool:
    return any(map(varies, value)) if isinstance(value, list | tuple) else varies(value)


def reconnect(overload: Any, slots: Mapping[str, str], arguments: Mapping[str, Any]) -> None:
    """Has the call that `torch.jit.trace` just recorded read its numbers from the tensors that gave them.

    `slots` has the schema's types, in order. Sizes are such tensors too.
    """
    graph = compat.jit_tracing_state().graph()
    # The search is recursive, since a submodule's calls are in a block.
    call = graph.findAllNodes(overload.name().partition(".")[0], True)[-1]

    def before_call(kind: str, inputs: Sequence[Any], result_type: Any) -> Any:
        return graph.create(kind, inputs).insertBefore(call).output().setType(result_type)

    def read(given: Any, recorded: Any, kind: str) -> Any:
        if not varies(given):
            return recorded
        reader, result_type = _READERS[kind]
        tensor = compat.jit_value_of(given)
        # Without a step between them, TorchScript would pass on the integer that the tensor was made from.
        return before_call(reader, [before_call("aten::detach", [tensor], tensor.type())], result_type)

    for index, (slot, kind) in enumerate(slots.items()):
        given, kind = arguments.get(slot), kind.rstrip("?")
        if kind in _READERS:
            call.replaceInput(index, read(given, call.inputsAt(index), kind))
        elif kind == "SymInt[]" and holds_varying(given):
            recorded = call.inputsAt(index)
            pairs = zip(arguments[slot], recorded.node().inputs(), strict=True)
            items = [read(each, constant, "SymInt") for each, constant in pairs]
            call.replaceInput(index, before_call("prim::ListConstruct", items, recorded.type()))
