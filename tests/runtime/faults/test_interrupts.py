"""Ctrl-C stops long work promptly, and loses nothing that was finished."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

STALLS = """\
import os, pathlib, time

def product(a, b):
    if len(a) == 5:
        pathlib.Path(__file__).with_name("stalled").write_text(f"{os.getpid()}\\n")
        time.sleep(600)
    return a @ b
"""


def interrupt_when_stalled(folder, *arguments, **environment):
    """Runs a command until a process of its writes its id to `stalled`. That process must end too."""
    command, marker = [sys.executable, "-m", "opsmith", *map(str, arguments)], folder / "stalled"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, **pipes) as process:
        try:
            while not (marker.exists() and marker.read_text().endswith("\n")):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=10)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    with pytest.raises(ProcessLookupError):
        os.kill(int(marker.read_text()), 0)
    return output


def test_a_check_reports_what_it_had_finished(tmp_path):
    (tmp_path / "stalls.py").write_text(STALLS)
    options = ["--like", "matmul", "--device", "cpu", "--shape", "4x4x4", "--shape", "5x4x4", "--json"]
    result = json.loads(interrupt_when_stalled(tmp_path, "check", f"{tmp_path}/stalls.py:product", *options))
    assert [failure["kind"] for failure in result["failures"]] == ["interrupted"] and not result["ok"]
    assert [summary["checked"] for summary in result["summaries"]] == [1]


def test_a_build_leaves_nothing_behind(tmp_path):
    compiler, scratch = tmp_path / "slow-c++", tmp_path / "scratch"
    compiler.write_text(f'#!/bin/sh\necho $$ > "{tmp_path}/stalled"\nexec sleep 600\n')
    compiler.chmod(0o755)
    scratch.mkdir()
    (tmp_path / "op.cpp").touch()
    arguments = "build", tmp_path / "op.cpp", "--out", scratch
    interrupt_when_stalled(tmp_path, *arguments, CXX=str(compiler), TMPDIR=str(scratch))
    assert not list(scratch.iterdir())
