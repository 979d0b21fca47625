"""Lets code that was written for a GPU run without one, as far as the compilation of its kernels."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: An H100's count stands for every GPU's. It sizes grids, and seldom changes the code.
MULTIPROCESSORS = 132


def shared_bytes(capability: int) -> int:
    """The most shared memory that a block can have."""
    return 1024 * (227 if 90 <= capability < 120 else 163 if capability in (80, 87) else 99)


def compilers_target(capability: int) -> contextlib.AbstractContextManager[object]:
    """PyTorch's extension builder and CuTe DSL would otherwise ask the GPU what to compile for."""
    variables = {
        "TORCH_CUDA_ARCH_LIST": f"{capability // 10}.{capability % 10}",
        "CUTE_DSL_ARCH": f"sm_{capability}" + "a" * (capability >= 90),
    }
    return mock.patch.dict(os.environ, variables)


class TensorsOnCpu(TorchFunctionMode):
    """Puts on the CPU whatever is meant for a GPU. Unlike fake tensors, these have values and addresses."""

    #: Whether tensors claim to be on a GPU, as launchers assert. Opsmith's own code needs the truth.
    disguised = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.cuda:
            return args[0]
        if self.disguised and func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return True
        if self.disguised and func == Tensor.device.__get__:
            return torch.device("cuda", 0)
        if func is Tensor.to:
            args = [_on_cpu(each) for each in args]
        if "device" in kwargs:
            kwargs = kwargs | {"device": _on_cpu(kwargs["device"])}
        return func(*args, **kwargs)


def _on_cpu(place: object) -> object:
    is_gpu = type(place) is int or (isinstance(place, str | torch.device) and str(place).startswith("cuda"))
    return "cpu" if is_gpu else place


@contextlib.contextmanager
def cuda_answers(capability: int) -> Iterator[None]:
    """Answers the questions that launchers commonly put to `torch.cuda`."""
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name=f"sm_{capability}",
        major=major,
        minor=minor,
        multi_processor_count=MULTIPROCESSORS,
        shared_memory_per_block_optin=shared_bytes(capability),
        warp_size=32,
    )
    with (
        mock.patch.multiple(
            torch.cuda,
            get_device_properties=lambda device=None: properties,
            current_device=lambda: 0,
            set_device=lambda device: None,
            get_rng_state=lambda device=None: None,
            set_rng_state=lambda state, device=None: None,
            synchronize=lambda device=None: None,
        ),
        mock.patch.multiple(torch.cuda.device, __enter__=lambda _: None, __exit__=lambda *_: False),
    ):
        yield
