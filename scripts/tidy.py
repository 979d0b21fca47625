"""Runs clang-tidy on every C++ and CUDA file, in parallel. Usage: python scripts/tidy.py [FILE...]

nvcc's command lines mean nothing to clang, and examples and templates have none, so all get the same flags.
Sources under extended/ are left out, since they mean nothing without their macros.
So is the PyTorch extension in examples/bring/, which needs PyTorch's headers.
Parsing headers is most of the cost, so a pass is remembered until the file, a header or the checks change.
"""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[1]
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "opsmith-tidy"
CMAKE_CACHE = (ROOT / "build/CMakeCache.txt").read_text()
SETTINGS = dict(re.findall(r"^(\w+):\w+=(.*)$", CMAKE_CACHE, re.MULTILINE))
CUDA = Path(SETTINGS["CMAKE_CUDA_COMPILER"]).parents[1]
SYSTEM_HEADERS = [
    *(folder for name, folder in SETTINGS.items() if re.fullmatch(r"OPSMITH_\w+_INCLUDE", name)),
    *(CUDA / "include", CUDA / "include" / "cccl", nanobind.include_dir(), sysconfig.get_path("include")),
]
FLAGS = [
    "-std=c++20",
    "-w",
    "-Iinclude",
    "-Isrc",
    '-DOPSMITH_VERSION="0"',
    '-DOPSMITH_BUILD_INCLUDES=""',
    '-DOPSMITH_CUDNN_LIBRARIES=""',
    *(f"-isystem{x}" for x in SYSTEM_HEADERS),
]
CUDA_FLAGS = ["-xcuda", "--cuda-host-only", f"--cuda-path={CUDA}", "-nocudalib", "--no-cuda-version-check"]
#: A change to one of these may change any file's result.
CONFIGURATION = [ROOT / ".clang-tidy", ROOT / "pyproject.toml", Path(__file__)]
CUDA_CHECKS = ["--checks=-performance-unnecessary-value-param"]  # a kernel has only values to take


def sources_of(path: Path, seen: set[Path]) -> set[Path]:
    """The file and the project's headers that it includes, directly or not."""
    seen.add(path)
    for name in re.findall(r'#include [<"](.+)[>"]', path.read_text(encoding="utf-8")):
        for folder in (path.parent, ROOT / "include", ROOT / "src"):
            if (header := (folder / name).resolve()).is_file() and header not in seen:
                sources_of(header, seen)
    return seen


def tidy(name: str) -> bool:
    inputs = [*sorted(sources_of(ROOT / name, set())), *CONFIGURATION]
    passed = PASSES / hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()
    if passed.exists():
        return True
    checks, flags = (CUDA_CHECKS, CUDA_FLAGS) if name.endswith(".cu") else ([], [])
    if "cutlass" in name:
        flags = [*flags, "-D__CUDACC_VER_MAJOR__=13"]  # or its builders refuse the toolkit
    command = ["clang-tidy", "--quiet", *checks, name, "--", *FLAGS, *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(f"{name}:\n{result.stdout or result.stderr}", flush=True)
        return False
    passed.touch()
    return True


PASSES.mkdir(parents=True, exist_ok=True)
list_files = ["git", "ls-files", "*.cpp", "*.cu", ":!*/extended/*", ":!examples/bring/*"]
files = sys.argv[1:] or subprocess.check_output(list_files, cwd=ROOT, text=True).splitlines()
with ThreadPoolExecutor(os.cpu_count()) as pool:
    sys.exit(0 if all(list(pool.map(tidy, files))) else 1)
