import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import opsmith
from opsmith._runtime.native import core
from opsmith._runtime.paths import cache_folder


@pytest.fixture(scope="session")
def contest():
    """The module of contest.cu. Untuned, steady runs; loose is the fastest right kernel, and then quick."""
    return opsmith.load(Path(__file__).with_name("contest.cu"))


@pytest.fixture(autouse=True)
def store(contest, tmp_path, monkeypatch):
    """An empty store's folder, in a cache that shares the other tests' builds."""
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "builds").symlink_to(cache_folder() / "builds")
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    core.forget_plans()
    yield tmp_path / "cache" / "tuning"
    core.forget_plans()


@pytest.fixture
def start_python():
    """Starts a program that has `opsmith`, `np` and `square(n)`, and kills it if it outlives the test."""
    started = []

    def start(program, *arguments, **environment):
        prelude = "import sys, numpy as np, opsmith\nsquare = lambda n: np.ones((n, n), np.float32)\n"
        command = [sys.executable, "-c", prelude + textwrap.dedent(program), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=os.environ | environment, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def run_python(start_python):
    """Runs such a program to its end, and gives its output and errors."""

    def run(*arguments, **environment):
        process = start_python(*arguments, **environment)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output, errors

    return run
