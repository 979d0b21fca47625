import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """\
import numpy as np, opsmith
assert opsmith.matmul(np.ones((2, 3), "f"), np.ones((3, 2), "f")).sum() == 12
"""


@pytest.fixture
def run_python():
    """Runs a program, after seeing that the CPU's kernels work there, and gives its output and errors."""

    def run(program, **environment):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run
