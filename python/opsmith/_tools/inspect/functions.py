"""Finds the machine code behind a Python function, by calling it."""

import contextlib
import importlib.util
import os
import re
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from opsmith._jit.options import BuildOptions
from opsmith._runtime.machine import device_of
from opsmith._tools import calls
from opsmith._tools.inspect import binaries, no_gpu
from opsmith._tools.inspect.native_calls import NativeCalls
from opsmith._tools.inspect.targets import (
    Code,
    Target,
    from_cute_dsl,
    from_kernels,
    from_library,
    from_triton,
)


def resolve(
    target: object,
    like: object,
    examples: object,
    shapes: Sequence[str],
    dtypes: Sequence[object],
    device: object,
    arch: str | None,
    build: BuildOptions,
) -> Target:
    device, local = device_of(device), binaries.local_capability()
    capability = binaries.capability(arch) if arch not in (None, "all") else local or 90
    launches = device != "cpu" and capability == local
    tensors, native, notes = no_gpu.TensorsOnCpu(), NativeCalls(), []
    launched: dict[object, Any] = {}
    stopped = None
    with contextlib.ExitStack() as stack:
        # The file is run under the stand-ins too, since it may make tensors and build extensions.
        if has_triton := importlib.util.find_spec("triton") is not None:
            from opsmith._tools.inspect import triton_launches
        stack.enter_context(mock.patch.dict(os.environ, CUTE_DSL_LINEINFO="1"))
        if not launches:
            stack.enter_context(no_gpu.compilers_target(capability))
            if has_triton:
                stack.enter_context(triton_launches.compiling_only(capability))
        if device == "cpu":
            stack.enter_context(no_gpu.cuda_answers(capability))
            stack.enter_context(tensors)
        found = calls.find(target, like, examples, "cuda" if device == "cpu" else device, build)
        if found.library:
            return from_library(found.name, found.library)
        prepared = calls.first_calls(found, shapes, dtypes, device)
        if has_triton:
            stack.enter_context(triton_launches.collecting(launched))
        tensors.disguised = True
        for call in prepared:
            try:
                with torch.no_grad(), native.watching():
                    call()
            except Exception as error:
                # Triton's compiler needs no GPU, so its errors are the function's own.
                if launches or type(error).__module__.startswith("triton."):
                    raise ValueError(f"{found.name} raised {_described(error, whole=True)}") from error
                stopped = error

    code = _of_triton(list(launched.values()))
    code += [each for compiled in native.cute_functions.values() for each in from_cute_dsl(compiled).code]
    for library in native.libraries():
        if whole := from_library(found.name, library).code:
            code += whole
            notes.append(f"It calls {library.name}, all of whose kernels are among these.")
    code += from_kernels(found.name, list(native.kernels.values()), None).code
    if stopped and not code:
        raise ValueError(
            f"{found.name} raised {_described(stopped)}\nIt had compiled no kernel by then. "
            f"If that error comes from the lack of a GPU, it needs one (sm_{capability}) to be inspected."
        ) from stopped
    if stopped:
        notes.append(f"Any later kernel needs a GPU to be found: the call ended with {_described(stopped)}")
    if native.cute_functions and device == "cpu":
        notes.append("CuTe DSL gives tensors on the CPU generic addresses, so a GPU's loads may differ.")
    if not code:
        notes.append(
            f"{found.name} launched no kernel of its own: none from Triton, CuTe DSL, an extension or "
            "opsmith.load. PyTorch's kernels and Opsmith's built-in ones aren't read."
        )
    return Target(found.name, code, notes=notes)


def _of_triton(kernels: list[Any]) -> list[Code]:
    """A function's versions share its name, so each gets the settings in which they differ."""
    if not kernels:
        return []
    from opsmith._tools.inspect.triton_launches import settings_of

    versions = Counter(kernel.name for kernel in kernels)
    settings = [(kernel, {f"{k}={v}": None for k, v in settings_of(kernel).items()}) for kernel in kernels]
    uses = Counter((kernel.name, setting) for kernel, own in settings for setting in own)
    return [
        replace(code, settings=", ".join(x for x in own if uses[kernel.name, x] < versions[kernel.name]))
        for kernel, own in settings
        for code in from_triton(kernel).code
    ]


def _described(error: Exception, whole: bool = False) -> str:
    """Names the last line that ran outside the installed packages and Opsmith, which is the user's."""
    package = str(Path(__file__).parents[2])
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if "packages/" not in f.filename and not f.filename.startswith(package)]
    place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()  # CuTe DSL colours its errors.
    cause: BaseException = error
    while cause.__cause__:  # Triton quotes the line, and leaves the reason to the first error in the chain.
        cause = cause.__cause__
    if not whole:
        message = message.partition("\n")[0].strip()
    elif str(cause) not in str(error):
        message += f"\n{cause}"
    return f"{type(error).__name__}{place}{': ' if message else ''}{message}"
