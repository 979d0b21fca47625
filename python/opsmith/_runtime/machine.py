"""What this machine has: GPUs, libraries and tools."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from opsmith._runtime.native import core, nvidia_folders

HOW_TO_GET_NVCC = "pip install 'opsmith[toolkit]', or set CUDA_HOME to a CUDA 13 toolkit"
_USUAL_TOOLKIT = Path("/usr/local/cuda")
_TOOLS = {
    "nvcc": f"Needed to build your own kernels: {HOW_TO_GET_NVCC}.",
    "c++": "Needed to build your own operators: install g++ 12 or later.",
    "cuobjdump": "Needed by `inspect`: pip install nvidia-cuda-cuobjdump",
    "nvdisasm": "Needed by `inspect`: pip install nvidia-cuda-nvdisasm",
    "compute-sanitizer": "Needed by `check` to find races: it comes with the CUDA toolkit.",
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
    """Looks in `CUDA_HOME`, on the PATH, then in NVIDIA's Python packages and the toolkit's usual place."""
    home = [f"{os.environ['CUDA_HOME']}/bin"] if "CUDA_HOME" in os.environ else []
    packaged, usual = nvidia_folders("bin"), _USUAL_TOOLKIT / "bin"
    # The system's compiler comes first, as in our own build. A packaged disassembler may know more GPUs.
    last = [usual, *packaged] if name == "nvcc" else [*packaged, usual]
    found = (shutil.which(name, path=folder) for folder in (*home, *os.get_exec_path(), *map(str, last)))
    tools = (Path(tool) for tool in found if tool)
    return next((tool for tool in tools if name != "nvcc" or _is_cuda_13(tool)), None)


@functools.cache
def _is_cuda_13(nvcc: Path) -> bool:
    try:
        return "release 13." in _banner(nvcc)
    except (OSError, subprocess.SubprocessError):
        return False


def _banner(tool: Path) -> str:
    return subprocess.run([tool, "--version"], capture_output=True, text=True, timeout=30, check=True).stdout


def gpus() -> list[Component]:
    found = []
    for index, gpu in enumerate(core.gpus()):
        major, minor = divmod(gpu["capability"], 10)
        size = f"{gpu['multiprocessors']} SMs, {gpu['memory_bytes'] / 2**30:.0f} GiB"
        runs = "all kernels" if gpu["hopper"] else "portable kernels" if major >= 8 else "too old: needs 8.0"
        detail = f"compute capability {major}.{minor}, {size}; {runs}"
        found.append(Component(f"cuda:{index}", gpu["name"], detail))
    return found or [Component("GPU", None, f"Only the cpu kernels can run: {core.why_no_gpu()}.")]


def libraries() -> list[Component]:
    driver, runtime = (f"{v // 1000}.{v % 1000 // 10}" if v else None for v in core.cuda_versions())
    detail = "the newest CUDA that it runs" if driver else "Install release 580 or later."
    found = [Component("driver", driver, detail), Component("runtime", runtime, "libcudart")]
    for library in core.Vendor:
        try:
            found.append(Component(library.name, core.vendor_version(library), core.vendor_path(library)))
        except core.Unsupported as missing:
            found.append(Component(library.name, None, str(missing)))
    try:
        version, detail = importlib.metadata.version("torch"), "the reference for `check` and `bench`"
    except importlib.metadata.PackageNotFoundError:
        version, detail = None, "Needed by `check` and `bench`: pip install torch"
    return [*found, Component("torch", version, detail)]


def tools() -> list[Component]:
    return [_tool(name, remedy) for name, remedy in _TOOLS.items()]


def _tool(name: str, remedy: str) -> Component:
    if (path := find_tool(name)) is None:
        return Component(name, None, remedy)
    try:
        banner = _banner(path)
    except (OSError, subprocess.SubprocessError) as error:
        return Component(name, None, f"{path} doesn't run ({error}). {remedy}")
    version = re.search(r"\d+(\.\d+){2,}", banner)
    return Component(name, version[0] if version else "unknown version", str(path))
