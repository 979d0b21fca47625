"""The packed function that an offloaded module calls."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi

from opsmith._runtime.native import core

#: Built modules hold this name and what `encode` gives, so a change to either needs a new version.
FUNCTION = "opsmith.call.v1"


def encode(operator: str, axes: Mapping[str, Sequence[int] | None], options: Mapping[str, Any]) -> str:
    """`axes` has the tensors in order, each with the permutation, if any, by which the operator sees it."""
    return json.dumps([operator, axes, options])


@functools.lru_cache(maxsize=4096)
def _decode(text: str) -> tuple[core.Function, dict[str, list[int] | None], dict[str, Any]]:
    operator, axes, options = json.loads(text)
    return core.Function(core.find_operator(operator)), axes, options


def _call(text: str, *tensors: Any) -> None:
    operator, axes, options = _decode(str(text))
    views = {}
    for (name, order), tensor in zip(axes.items(), tensors, strict=True):
        view = core.Tensor.from_dlpack(tensor)
        views[name] = core.permuted(view, order) if order else view
    device = views["out"].device
    stream = 0 if device == "cpu" else tvm_ffi.get_raw_stream(tensors[-1].device)
    core.order_own_stream(device, stream, after=True)
    operator(**views, **options)
    core.order_own_stream(device, stream, after=False)


tvm_ffi.register_global_func(FUNCTION, _call, override=True)
