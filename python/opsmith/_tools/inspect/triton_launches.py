"""Collects the kernels that Triton launches. A stand-in for its driver lets it compile them without a GPU."""

import contextlib
import copy
import gc
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner, driver
from triton.runtime.errors import OutOfResources, PTXASError

from opsmith._tools.inspect import no_gpu

_run_autotuner = Autotuner.run


@contextlib.contextmanager
def collecting(kernels: dict[object, Any]) -> Iterator[None]:
    """Adds each CompiledKernel that is launched, whenever it was compiled."""

    def launched(metadata: Any) -> None:
        # The hook gets only the driver's handle, and Triton keeps no table of those.
        if (handle := metadata.data["function"]) not in kernels:
            for each in gc.get_objects():
                if type(each) is CompiledKernel and vars(each).get("function") == handle:
                    kernels[handle] = each

    knobs.runtime.launch_enter_hook.add(launched)
    try:
        yield
    finally:
        knobs.runtime.launch_enter_hook.remove(launched)


def settings_of(kernel: Any) -> dict[str, object]:
    """Returns what tells a function's versions apart: its arguments' types, its constants and its options."""
    source = kernel.src
    names = list(getattr(source, "signature", {}))
    constants = {names[path[0]]: value for path, value in getattr(source, "constants", {}).items()}
    options = {name: getattr(kernel.metadata, name) for name in ("num_warps", "num_stages", "num_ctas")}
    return {**getattr(source, "signature", {}), **constants, **options}


@contextlib.contextmanager
def compiling_only(capability: int) -> Iterator[None]:
    # `set_active` can't be undone without a GPU.
    with (
        mock.patch.object(driver, "_active", _Driver(capability)),
        mock.patch.object(Autotuner, "run", _run_every_config),
    ):
        yield


class _Driver:
    """Loads and launches nothing, but calls the launch hook as NVIDIA's does."""

    def __init__(self, capability: int) -> None:
        self._capability = capability
        properties = {
            "max_shared_mem": no_gpu.shared_bytes(capability),
            "multiprocessor_count": no_gpu.MULTIPROCESSORS,
            "max_num_regs": 65536,
            "warpSize": 32,
        }
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: properties,
            # These are a module, a function, its registers, its spills and its most threads.
            load_binary=lambda *_: (object(), object(), 32, 0, 1024),
        )

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> int:
        """Triton caches kernels by device, and these must never be taken for a real one's."""
        return -self._capability

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def launcher_cls(self, source: object, metadata: object) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            description, enter_hook = arguments[6:8]
            enter_hook(description)

        return launch


def _run_every_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Nothing can be timed, so each configuration runs in a copy of the autotuner, which stores no winner."""
    tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
    kernels, errors = [], []
    for config in tuner.prune_configs(kwargs):
        alone = copy.copy(tuner)
        alone.configs = [config]
        try:
            kernels.append(_run_autotuner(alone, *args, **kwargs))
            tuner.best_config = config
        except (OutOfResources, CompileTimeAssertionFailure, PTXASError) as error:  # Triton skips these too.
            errors.append(error)
    tuner.nargs = None
    if not kernels:
        raise errors[0]
    return kernels[-1]
