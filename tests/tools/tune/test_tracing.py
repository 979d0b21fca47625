import subprocess
from pathlib import Path

import pytest

from opsmith._runtime.machine import find_tool

TWO_CALLS = "for _ in range(2): opsmith.matmul(square(4), square(4))"
PROBLEM = "matmul(a=float32[4,4], b=float32[4,4], precision=highest, out=float32[4,4], device=cpu)"
NEW = f"opsmith: {PROBLEM} -> cpu (the only candidate)"
CACHED = f"opsmith: {PROBLEM} -> cpu (the only candidate, cached)"


@pytest.mark.parametrize(
    ("level", "lines"),
    [
        ("0", []),
        ("1", [NEW]),
        ("2", [NEW, CACHED]),
        ("yes", ["opsmith: OPSMITH_LOG is 'yes', but must be 0, 1 or 2: using 1", NEW]),
    ],
)
def test_the_log_shows_decisions(run_python, level, lines):
    assert run_python(TWO_CALLS, OPSMITH_LOG=level)[1].splitlines() == lines


def test_calls_and_races_are_nvtx_ranges(run_python, tmp_path):
    tool = tmp_path / "printer.so"
    source = Path(__file__).with_name("nvtx_printer.cpp")
    subprocess.run(
        [find_tool("nvcc"), "-shared", "-Xcompiler=-fPIC", "-cudart=none", source, "-o", tool], check=True
    )
    program = f"{TWO_CALLS}\nwith opsmith.tuning(): opsmith.matmul(square(4), square(4))"
    lines = run_python(program, NVTX_INJECTION64_PATH=str(tool))[0].splitlines()
    assert lines[:6] == ["push matmul cpu", "pop"] * 2 + [f"push race {PROBLEM}", "push matmul cpu"]
    assert lines.count("pop") == len(lines) / 2
