"""`tune --extended`: builds and loads the variants that specs propose, and caches those that win."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opsmith._harness.workload import Workload
from opsmith._jit.compiler import BuildError
from opsmith._jit.load import binary_of
from opsmith._runtime.native import core
from opsmith._runtime.operators import operator_of, selects

if TYPE_CHECKING:
    from opsmith.spec import Variant

_COMPILER_BYTES = 4 << 30  # nvcc takes this much for one CUTLASS kernel.


@dataclass
class LoadedVariants:
    binaries: set[str] = field(default_factory=set)
    errors: dict[str, str] = field(default_factory=dict)  #: by name, for those that didn't build or load
    cached: set[str] = field(default_factory=set)

    def cache_winner(self, workload: Workload, winner: str | None) -> None:
        """Puts a winner in the kernel cache for later processes, if it is one of the variants."""
        if not (winner and self.binaries):
            return
        operator = operator_of(workload.operator)
        for kernel in operator.kernels():
            if kernel.name == winner.partition(":")[0] and kernel.binary in self.binaries:
                core.cache_kernel(operator, kernel)
                self.cached.add(kernel.name)


def load_variants(
    workloads: Sequence[Workload],
    device: str,
    kernel: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> LoadedVariants:
    """Loads every workload's variants before any is tuned, so that each result has met them all."""
    proposed = {repr(variant): variant for each in workloads for variant in _variants_for(each, device)}
    variants = [v for v in proposed.values() if not kernel or selects(kernel, v.name)]
    say(f"building {len(variants)} variant(s), or finding them in the cache")

    loaded = LoadedVariants()
    pool = ThreadPoolExecutor(_compilers_at_once())
    try:
        builds = [pool.submit(_build, variant) for variant in variants]
        for variant, build in zip(variants, builds, strict=True):
            try:
                binary = build.result()
                core.load_library(binary, str(binary))
                loaded.binaries.add(str(binary))
            except (BuildError, ValueError) as error:
                loaded.errors[variant.name] = str(error)
                say(f"{variant.name} is left out: {error}")
    finally:
        pool.shutdown(cancel_futures=True)
    return loaded


def _variants_for(workload: Workload, device: str) -> Iterable["Variant"]:
    from opsmith._spec.discovery import call_with, spec_of
    from opsmith.spec import Variant

    try:
        operator, arguments = operator_of(workload.operator), workload.stand_ins(device)
        operator.describe(**arguments)
    except (ValueError, TypeError, core.Unsupported, MemoryError):
        return []  # The workload's own result will say why.
    propose = spec_of(operator).extended
    if propose is None:
        return []
    variants = list(call_with(propose, {name: _for_spec(value, device) for name, value in arguments.items()}))
    for variant in variants:
        if not isinstance(variant, Variant):
            raise TypeError(f"{operator.name}'s `extended` gave {variant!r}, but must give Variant objects")
    return variants


def _for_spec(value: Any, device: str) -> Any:
    """A workload's tensors are the engine's, and may have negative strides. A spec deals in PyTorch's."""
    import torch

    if not isinstance(value, core.Tensor):
        return value
    strides = [abs(stride) for stride in value.strides]
    return torch.empty_strided(value.shape, strides, dtype=getattr(torch, value.dtype), device=device)


def _build(variant: "Variant") -> Path:
    defines = {**variant.defines, "KERNEL_NAME": f'"{variant.name}"'}
    return binary_of(variant.source, defines=defines)


def _compilers_at_once() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // _COMPILER_BYTES))
