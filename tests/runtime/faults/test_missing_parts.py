"""Whatever a machine lacks gets one clear message, and what doesn't need it still works."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from opsmith._jit import toolchain

DOCTOR = "from opsmith._cli import app; app(['doctor', '--json'], standalone_mode=False)\n"
ATTEMPT = """
def attempt(work):
    try:
        work()
    except (RuntimeError, ValueError) as error:
        print("refused:", error)
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    def build(*flags):
        library = tmp_path_factory.mktemp("shim") / "lacking.so"
        folders = [f"-isystem{folder}" for folder in toolchain.system_includes(None)]
        source = Path(__file__).with_name("lacking.cpp")
        subprocess.run(
            ["c++", "-std=c++20", "-shared", "-fPIC", *folders, *flags, source, "-o", library], check=True
        )
        return str(library)

    return build


def test_no_driver(run_python, shim):
    program = ATTEMPT + "attempt(lambda: opsmith.generate([4], device='cuda'))\n" + DOCTOR
    refusal, doctor = run_python(program, LD_PRELOAD=shim(), LACKING="libcuda.so").split("\n", 1)
    assert refusal.startswith("refused:") and "install release 580 or later" in refusal
    assert "Only the cpu kernels can run" in doctor


def test_no_cudnn(run_python, shim):
    output = run_python(DOCTOR, LD_PRELOAD=shim(), LACKING="libcudnn")
    assert "cuDNN (libcudnn.so.9) was not found: pip install nvidia-cudnn-cu13" in output


@pytest.mark.gpu
def test_convolution_runs_without_cudnn(run_python, shim):
    program = """
x, weight = (opsmith.generate([n, 16, 3, 3], "float16", "constant", value=1, device="cuda") for n in (2, 8))
print(np.from_dlpack(opsmith.conv(x, weight).to("cpu")).sum())
attempt(lambda: opsmith.conv(x, weight, kernel="cudnn"))
"""
    total, refusal = run_python(ATTEMPT + program, LD_PRELOAD=shim(), LACKING="libcudnn").split("\n", 1)
    assert float(total) == 2 * 8 * 16 * 9
    assert refusal.count("pip install nvidia-cudnn-cu13") == 1


def test_no_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No module named torch', name='torch')")
    hidden = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    command = [sys.executable, "-m", "opsmith", "check", "matmul"]
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "pip install torch" in done.stderr


def test_an_older_gpu(run_python, shim):
    output = run_python(DOCTOR, LD_PRELOAD=shim("-DTURING"))
    assert "Tesla T4" in output and "compute capability 7.5" in output and "too old: needs 8.0" in output


def test_a_full_disk_costs_no_winner_in_this_process(run_python, tmp_path):
    program = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        for n in (4, 5):
            a = np.ones((n, n), "f")
            with opsmith.tuning():
                opsmith.matmul(a, a)
            print(opsmith.explain(opsmith.matmul, a, a).plan.why)
    """
    output = run_python(program, OPSMITH_CACHE=str(tmp_path))
    assert output.count("the stored winner") == 2 and output.count("can't write tuning results") == 1
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]
