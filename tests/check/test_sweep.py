"""scripts/sweep.py, on the CPU kernels."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts/sweep.py"


def sweep(log, *options):
    command = [
        sys.executable,
        SCRIPT,
        "seeds",
        "--device",
        "cpu",
        "--operator",
        "quantize_rows",
        "--seeds",
        "2",
    ]
    done = subprocess.run([*command, "--log", log, *options], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout


def test_a_sweep_repeats_only_what_has_not_passed_under_its_label(tmp_path):
    log = tmp_path / "sweep.jsonl"
    earlier = [
        {"label": "new cpu", "task": "seeds quantize_rows bfloat16 0-1", "failure": ""},
        {"label": "new cpu", "task": "seeds quantize_rows float16 0-1", "failure": "wrong"},
        {"label": "old cpu", "task": "seeds quantize_rows float32 0-1", "failure": ""},
    ]
    log.write_text("\n".join([*map(json.dumps, earlier), '{"label": "new']))

    status, output = sweep(log, "--label", "new")

    assert (status, output.splitlines()[-1]) == (0, "2 passed, 0 failed, 1 had passed before")
    added = [json.loads(line) for line in log.read_text().splitlines()[4:]]
    assert sorted(entry["task"].split()[2] for entry in added) == ["float16", "float32"]


def test_a_task_that_stalls_fails(tmp_path):
    status, output = sweep(tmp_path / "sweep.jsonl", "--timeout", "0")
    assert status == 1
    assert output.count("FAILED\nit was still running after 0 s") == 3


def test_a_sweep_may_be_narrowed_to_a_dtype(tmp_path):
    status, output = sweep(tmp_path / "log", "--dtype", "float32")
    assert (status, output.splitlines()[:-1]) == (0, ["seeds quantize_rows float32 0-1: passed"])
    assert sweep(tmp_path / "log", "--dtype", "int8")[0] == 2
