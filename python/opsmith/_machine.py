"""What this machine has: GPUs, libraries and tools."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from opsmith._native import core, nvidia_folders

_TOOLS = {
    "nvcc": "Needed to build your own kernels: install the CUDA 13 toolkit.",
    "c++": "Needed to build your own operators: install g++ 12 or later.",
    "cuobjdump": "Needed by `inspect`: pip install nvidia-cuda-cuobjdump",
    "nvdisasm": "Needed by `inspect`: pip install nvidia-cuda-nvdisasm",
    "compute-sanitizer": "Needed by `check --sanitize`: it comes with the CUDA toolkit.",
    "ncu": "Needed by `profile`: install Nsight Compute.",
}


@dataclass(frozen=True)
class Component:
    name: str
    version: str | None  #: None if it is missing
    detail: str  #: where it is, or how to get it


def default_device() -> str:
    return "cuda" if core.gpus() else "cpu"


def device_of(device: object) -> str:
    """The name of a device that this machine has. None stands for the default."""
    name = default_device() if device is None else str(device)
    if not (parts := re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)):
        raise ValueError(f"device is {name!r}, but must be cpu, cuda or cuda:N")
    if name != "cpu" and int(parts[1] or 0) >= (count := len(core.gpus())):
        why = f"the last GPU is cuda:{count - 1}" if count else f"there is no GPU: {core.why_no_gpu()}"
        raise ValueError(f"device is {name!r}, but {why}")
    return name


def find_tool(name: str) -> Path | None:
    """Looks in `CUDA_HOME`, on the PATH, in NVIDIA's Python packages, then where the toolkit usually is."""
    home = [f"{os.environ['CUDA_HOME']}/bin"] if "CUDA_HOME" in os.environ else []
    folders = [*home, *os.get_exec_path(), *map(str, nvidia_folders("bin")), "/usr/local/cuda/bin"]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found) if found else None


def gpus() -> list[Component]:
    def describe(gpu: "core._Gpu") -> str:
        major, minor = divmod(gpu["capability"], 10)
        kernels = (
            "all kernels" if gpu["hopper"] else "portable kernels" if major >= 8 else "too old: needs 8.0"
        )
        memory = gpu["memory_bytes"] / 2**30
        return (
            f"compute capability {major}.{minor}, {gpu['multiprocessors']} SMs, {memory:.0f} GiB; {kernels}"
        )

    found = [Component(f"cuda:{i}", gpu["name"], describe(gpu)) for i, gpu in enumerate(core.gpus())]
    return found or [Component("GPU", None, f"Only the cpu kernels can run: {core.why_no_gpu()}.")]


def libraries() -> list[Component]:
    driver, runtime = (f"{v // 1000}.{v % 1000 // 10}" if v else None for v in core.cuda_versions())
    found = [
        Component(
            "driver", driver, "the newest CUDA that it runs" if driver else "Install release 580 or later."
        ),
        Component("runtime", runtime, "libcudart"),
    ]
    for library in core.Vendor:
        try:
            found.append(Component(library.name, core.vendor_version(library), core.vendor_path(library)))
        except core.Unsupported as missing:
            found.append(Component(library.name, None, str(missing)))
    try:
        torch = Component(
            "torch", importlib.metadata.version("torch"), "the reference for `check` and `bench`"
        )
    except importlib.metadata.PackageNotFoundError:
        torch = Component("torch", None, "Needed by `check` and `bench`: pip install torch")
    return [*found, torch]


def tools() -> list[Component]:
    return [_tool(name, remedy) for name, remedy in _TOOLS.items()]


def _tool(name: str, remedy: str) -> Component:
    if (path := find_tool(name)) is None:
        return Component(name, None, remedy)
    try:
        banner = subprocess.run(
            [path, "--version"], capture_output=True, text=True, timeout=30, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        return Component(name, None, f"{path} doesn't run ({error}). {remedy}")
    version = re.search(r"\d+(\.\d+){2,}", banner)
    return Component(name, version[0] if version else "unknown version", str(path))
