"""A test whose first parameter is `gpus` runs in a process of its own, on two simulated GPUs.

`gpus` is a server.Gpus. The other arguments must be JSON, and one called `model` picks from server.MODELS.
"""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opsmith._jit import toolchain

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def gpus(tmp_path_factory, private_cache):
    folder = tmp_path_factory.mktemp("simulated")
    library, output = folder / "libsimulated.so", folder / "output"
    # Under the driver's name, it is also what a search for the driver finds.
    flags = ["-std=c++20", "-O1", "-foptimize-sibling-calls", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    headers = [f"-isystem{each}" for each in toolchain.system_includes(None)]
    subprocess.run(["c++", *flags, *headers, *HERE.glob("*.cpp"), "-o", library], check=True)
    with (
        output.open("a") as errors,
        subprocess.Popen(
            [sys.executable, HERE / "server.py"],
            env=os.environ | {"LD_PRELOAD": str(library), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as server,
    ):

        def run(*request):
            errors.truncate(0)
            print(json.dumps(request), file=server.stdin, flush=True)
            if (status := server.stdout.readline().strip()) != "0":
                pytest.fail(f"exit status {status}\n{output.read_text()}", pytrace=False)

        yield run


def pytest_pyfunc_call(pyfuncitem):
    first, *others = inspect.signature(pyfuncitem.obj).parameters or [None]
    if first != "gpus":
        return None
    given = pyfuncitem.funcargs
    given["gpus"](str(pyfuncitem.path), pyfuncitem.originalname, {name: given[name] for name in others})
    return True
