"""The examples in examples/bring. Without a GPU, Triton interprets its kernels."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opsmith._harness.foreign.extension import library_of
from opsmith._jit.options import BuildOptions

BRING = Path(__file__).parents[3] / "examples/bring"
NAMES = ["softmax.py", "write_kv_cache.py", "add_rms_norm.py", "silu_and_mul.cu"]


def run(command, name, device, *options):
    words = [sys.executable, "-m", "opsmith", command, BRING / name, "--device", device, "--json", *options]
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu" and name.endswith(".py")))}
    done = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", NAMES)
def test_each_passes(name, device):
    # The interpreter is too slow for the derived cases' long rows.
    result = run("check", name, device, *["--no-explore"] * (device == "cpu" and name.endswith(".py")))
    assert all(summary["checked"] and not summary["declined"] for summary in result["summaries"])
    assert any("gradients" in each for each in result["untested"]) == (name != "add_rms_norm.py")


@pytest.mark.gpu
@pytest.mark.timing
@pytest.mark.parametrize("name", NAMES)
def test_each_is_timed(name):
    backward = ["--backward"] * (name == "add_rms_norm.py")
    assert run("bench", name, "cuda", "--rounds", "3", "--no-compile", *backward)["races"]


def test_the_extension_has_machine_code_with_its_lines():
    assert b"-lineinfo" in library_of(BRING / "silu_and_mul.cu", BuildOptions()).read_bytes()
