"""Watches which compiled code a Python function enters: CuTe DSL, extensions and loaded operators."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch

from opsmith._runtime.native import core
from opsmith._runtime.operators import Function

#: Their native modules hold no kernel of the user's, and some are too large to search.
_FRAMEWORKS = {"torch", "triton", "cutlass", "cuda", "numpy", "opsmith", *sys.stdlib_module_names}


@dataclass
class NativeCalls:
    cute_functions: dict[int, Any] = field(default_factory=dict)
    kernels: dict[tuple[str, str], core.Kernel] = field(default_factory=dict)  #: of loaded operators
    _modules: set[object] = field(default_factory=set)
    _namespaces: set[str] = field(default_factory=set)  #: of `torch.ops`

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """None of these has a hook of its own, so this uses Python's hook for profilers."""

        def call_operator(function: Function, /, *args: Any, **kwargs: Any) -> Any:
            operator = function._operator
            self.kernels |= {(operator.name, each.name): each for each in operator.kernels() if each.source}
            return core.Function.__call__(function, *args, **kwargs)

        previous = sys.getprofile()
        with mock.patch.object(Function, "__call__", call_operator):
            sys.setprofile(self._observe)
            try:
                yield
            finally:
                sys.setprofile(previous)

    def _observe(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "c_call":
            self._modules.add(callee.__module__)
        elif event == "call" and frame.f_code.co_name in ("__call__", "run_compiled_program", "to"):
            module = frame.f_globals.get("__name__", "")
            if module == type(torch.ops).__module__:
                self._namespaces.add(str(frame.f_locals.get("self")).partition(".")[0])
            elif module.startswith("cutlass.") and hasattr(owner := frame.f_locals.get("self"), "ir_module"):
                self.cute_functions[id(owner)] = owner

    def libraries(self) -> list[Path]:
        """An extension that PyTorch has built isn't in `sys.modules`, but its file has its module's name."""
        modules = [name.split(".") for name in self._modules if isinstance(name, str)]
        stems = {parts[-1]: parts[:-1] for parts in modules if parts[0] not in _FRAMEWORKS}
        mapped = map(Path, re.findall(r" (/.*\.so)$", Path("/proc/self/maps").read_text(), re.MULTILINE))
        found = [
            path
            for path in mapped
            if (package := stems.get(path.name.partition(".")[0])) is not None
            and path.parent.match("/".join(package) or "*")
        ]
        namespaces = [name.encode() + b"\0" for name in self._namespaces - {"aten", "prim", "opsmith"}]
        for path in map(Path, sorted(torch.ops.loaded_libraries) if namespaces else ()):
            content = path.read_bytes()
            found += [path] if any(name in content for name in namespaces) else []
        return list(dict.fromkeys(found))
