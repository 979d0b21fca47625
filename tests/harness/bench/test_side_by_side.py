"""benchmarks/side_by_side.py, which prepares the whole-model benchmarks side by side."""

import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
import torch
from side_by_side import measure_all

def case():
    return torch.get_num_threads

if __name__ == "__main__":
    torch.set_num_threads(7)
    print(list(measure_all([case, case])))
"""


def test_cases_share_the_hosts_threads(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3] / "benchmarks"), prepend=os.pathsep)
    done = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True)
    assert done.stdout.strip() == "[3, 3]", done.stderr
