import functools
import subprocess
import sys
from pathlib import Path

import pytest

from opsmith._runtime.machine import find_tool

KERNELS = Path(__file__).parent / "kernels"


@pytest.fixture(scope="session")
def tool():
    """Runs one of NVIDIA's tools and returns its output."""

    def run(name, *arguments):
        if (path := find_tool(name)) is None:
            pytest.skip(f"{name} is not installed")
        return subprocess.run([path, *arguments], capture_output=True, text=True, check=True).stdout

    return run


@pytest.fixture(scope="session")
def cubin(tool, tmp_path_factory):
    """Compiles a file of kernels/, once."""

    @functools.cache
    def compiled(stem, arch="sm_90a"):
        path = tmp_path_factory.mktemp("cubin") / f"{stem}.cubin"
        tool("nvcc", "-cubin", "-lineinfo", "-std=c++20", f"-arch={arch}", KERNELS / f"{stem}.cu", "-o", path)
        return path

    return compiled


@pytest.fixture(scope="session")
def cli():
    def run(*arguments, stdin=None):
        command = [sys.executable, "-m", "opsmith", *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)

    return run
