"""Asks the driver what is in a CUDA graph."""

import ctypes
import functools
import re
from typing import Any

import torch

from opsmith._torch import compat

_KERNEL_NODE = 0
_OTHER_NODES = {1: "memcpy", 2: "memset", 3: "host function", 4: "child graph"}


class _KernelNode(ctypes.Structure):
    """This mirrors CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid_block_and_shared_bytes", ctypes.c_uint * 7),
        ("parameters_and_extra", ctypes.c_void_p * 2),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with status {status}")


def launches_in(graph: torch.cuda.CUDAGraph) -> list[str]:
    handle, count = ctypes.c_void_p(graph.raw_cuda_graph()), ctypes.c_size_t()
    _call("cuGraphGetNodes", handle, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    if count.value:
        _call("cuGraphGetNodes", handle, nodes, ctypes.byref(count))
    return [name for node in nodes if (name := _name_of(ctypes.c_void_p(node)))]


def _name_of(node: ctypes.c_void_p) -> str | None:
    kind, fields, name = ctypes.c_int(), _KernelNode(), ctypes.c_char_p()
    _call("cuGraphNodeGetType", node, ctypes.byref(kind))
    if kind.value != _KERNEL_NODE:
        return _OTHER_NODES.get(kind.value)
    try:
        _call("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(fields))
        if fields.function:
            _call("cuFuncGetName", ctypes.byref(name), ctypes.c_void_p(fields.function))
        else:
            _call("cuKernelGetName", ctypes.byref(name), ctypes.c_void_p(fields.kernel))
    except RuntimeError as error:
        return f"a kernel without a name ({error})"
    return short_name(compat.demangle((name.value or b"").decode(errors="replace")))


def short_name(signature: str, width: int = 100) -> str:
    """Drops the return type, namespaces, casts and parameters."""
    name = re.sub(r"^void |(\w+::|\(anonymous namespace\)::)+", "", signature)
    name = re.sub(r"\([\w ]+\)(?=-?\d)", "", name)
    openings = (found.start() for found in re.finditer(r"\(", name))
    name = name[: next((at for at in openings if name.count("<", 0, at) == name.count(">", 0, at)), None)]
    return name if len(name) <= width else f"{name[: width - 1]}…"
