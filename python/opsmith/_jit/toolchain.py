"""Finds the compilers, and the headers and libraries that an operator is built against."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from opsmith._runtime.machine import HOW_TO_GET_NVCC, find_tool
from opsmith._runtime.native import PACKAGE_FOLDER, core, nvidia_folders

HOPPER = "-gencode=arch=compute_90a,code=sm_90a"
_OLDEST_CAPABILITY = 80
#: The variables that change what the compilers do.
_ENVIRONMENT = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS")


def cxx() -> Path:
    name = os.environ.get("CXX") or "c++"
    if found := find_tool(name):
        return found.absolute()
    raise FileNotFoundError(f"the C++ compiler {name!r} was not found: install g++ 12 or later, or set CXX")


def nvcc() -> Path:
    if found := find_tool("nvcc"):
        return found.absolute()
    raise FileNotFoundError(f"nvcc 13 was not found: {HOW_TO_GET_NVCC}")


def identity(compilers: Iterable[Path]) -> list[object]:
    """Identifies this installation of the compilers without running them."""
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in compilers]
    return [*files, *(os.environ.get(name) for name in _ENVIRONMENT)]


def default_includes(compiler: Path) -> list[Path]:
    """Returns the C++ compiler's default include folders."""
    command: list[str | Path] = [compiler, "-E", "-Wp,-v", "-xc++", os.devnull]
    listing = subprocess.run(command, capture_output=True, check=False).stderr
    return [Path(os.fsdecode(line)).resolve() for line in re.findall(rb"^ (/.*)", listing, re.MULTILINE)]


def gpu_targets() -> list[str]:
    """Returns nvcc's flags for this machine's GPUs, or for Hopper if it has none."""
    capabilities = sorted({gpu["capability"] for gpu in core.gpus()})
    return [
        HOPPER if capability == 90 else f"-gencode=arch=compute_{capability},code=sm_{capability}"
        for capability in capabilities
        if capability >= _OLDEST_CAPABILITY
    ] or [HOPPER]


def _toolkit_folders(*parts: str) -> list[Path]:
    """Returns those of the CUDA toolkit's folders that exist. The nvcc on the PATH may be only a wrapper."""
    compiler = find_tool("nvcc")
    for root in [*([compiler.resolve().parents[1]] if compiler else []), Path("/usr/local/cuda")]:
        for home in (*root.glob(f"targets/{os.uname().machine}-linux"), root):
            if (home / "include/cuda_runtime.h").exists():
                return [home / part for part in parts if (home / part).is_dir()]
    return []


def _third_party(name: str, in_its_package: str, marker: str) -> list[Path]:
    """A wheel ships these headers. An editable install leaves them in the packages that they came in."""
    shipped = PACKAGE_FOLDER / "third_party" / name
    roots = (shipped, *(Path(entry, in_its_package) for entry in sys.path if entry))
    return next(([root] for root in roots if (root / "include" / marker).is_dir()), [])


def _cutlass_folders(root: Path) -> list[Path]:
    if (root / "cutlass/cutlass.h").exists():
        return [root]
    if not (root / "include/cutlass/cutlass.h").exists():
        raise FileNotFoundError(f"cutlass is {str(root)!r}, but that has no include/cutlass/cutlass.h")
    return [folder for folder in (root / "include", root / "tools/util/include") if folder.is_dir()]


def system_includes(cutlass: Path | None) -> list[Path]:
    """Returns the third-party include folders, in search order."""
    cutlass_roots = [cutlass] if cutlass else _third_party("cutlass", "cutlass_library/source", "cute")
    return [
        *(folder for root in cutlass_roots for folder in _cutlass_folders(root)),
        *(root / "include" for root in _third_party("cudnn-frontend", ".", "cudnn_frontend")),
        *_toolkit_folders("include", "include/cccl"),
        *nvidia_folders("include"),
    ]


def link_arguments() -> list[str]:
    """Links the engine and the shared CUDA runtime, whose error state the dispatcher reads after each run."""
    folders = [PACKAGE_FOLDER / "lib", *nvidia_folders("lib"), *_toolkit_folders("lib64", "lib")]
    search = [part for folder in folders for part in (f"-L{folder}", "-Xlinker", f"-rpath={folder}")]
    search += [f"-L{folder}" for folder in _toolkit_folders("lib64/stubs", "lib/stubs")]  # for -lcuda
    return [*search, "-lopsmith", "-l:libcudart.so.13"]
