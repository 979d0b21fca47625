import json
import subprocess
import sys

import pytest

from opsmith._cli.profiled_call import Call
from opsmith._runtime.machine import find_tool
from opsmith._runtime.native import core
from opsmith._tools import profile

METRICS = profile.METRICS | profile.STALLS
COLUMNS = [
    "ID",
    "Process Name",
    "Kernel Name",
    "Block Size",
    "Grid Size",
    "Metric Name",
    "Metric Unit",
    "Metric Value",
]


def report(*launches):
    rows = [COLUMNS] + [
        [index, "python", name, "(256, 1, 1)", "(132, 1, 1)", METRICS[figure], "", value]
        for index, (name, figures) in enumerate(launches)
        for figure, value in figures.items()
    ]
    return "==PROF== Connected\nthe program's output\n" + "\n".join(
        ",".join(f'"{cell}"' for cell in row) for row in rows
    )


@pytest.fixture
def script(tmp_path):
    (path := tmp_path / "run.py").write_text("")
    return path


@pytest.fixture
def mock_ncu(tmp_path, monkeypatch):
    """Installs an ncu that prints the given text, and returns the file that receives its arguments."""

    def install(output, status=0):
        (ncu := tmp_path / "bin" / "ncu").parent.mkdir()
        record = tmp_path / "arguments.json"
        ncu.write_text(
            f"#!{sys.executable}\nimport json, sys\njson.dump(sys.argv[1:], open({str(record)!r}, 'w'))\n"
            f"print({output!r})\nsys.exit({status})"
        )
        ncu.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        return record

    return install


def test_the_longest_kernel_is_shown(cli, mock_ncu, script):
    gemm = {
        "nanoseconds": "156,300",
        "compute_percent": "91.2",
        "dram_percent": "20.5",
        "tensor_core_percent": "n/a",
    }
    record = mock_ncu(report(("pad(float*, int)", {"nanoseconds": "2,000"}), ("gemm<128, 256>()", gemm)))
    done = cli("profile", script, "--kernel", "a+b", "--", "--size", "3")
    text = " ".join(done.stdout.split())
    assert text.startswith("gemm<128, 256>() bound by arithmetic, at 91% of its peak time 156.3 µs")
    assert "also ran pad(float*, int): 2.0 µs" in text and "tensor cores" not in text
    arguments = json.loads(record.read_text())
    assert arguments[:2] == ["--clock-control", "none"]
    assert arguments[-5:] == [r"regex:a\+b", sys.executable, str(script), "--size", "3"]


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({"dram_percent": "88", "compute_percent": "70"}, "DRAM bandwidth"),
        ({"dram_percent": "3", "waves": "0.12"}, "its size"),
        (
            {"dram_percent": "30", "a barrier": "1.5", "global or local memory": "9"},
            "wait most for global or local",
        ),
    ],
)
def test_the_verdict(cli, mock_ncu, script, figures, verdict):
    mock_ncu(report(("k()", figures)))
    assert verdict in json.loads(cli("profile", script, "--json").stdout)["launches"][0]["bound_by"]


@pytest.mark.parametrize(
    ("output", "status", "reason"),
    [
        (
            "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission",
            1,
            "may not read the GPU's performance counters",
        ),
        ("==WARNING== No kernels were profiled.", 0, "no kernel was launched"),
        ("==ERROR== The application returned an error code (3).", 3, "error code (3)"),
    ],
)
def test_it_says_why_it_cannot(cli, mock_ncu, script, output, status, reason):
    mock_ncu(output, status)
    done = cli("profile", script)
    assert (done.returncode, reason in done.stderr) == (2, True)


def test_without_nsight_compute(monkeypatch):
    monkeypatch.setattr(profile, "find_tool", lambda name: None)
    with pytest.raises(OSError, match="Install Nsight Compute"):
        profile.profile_command(["true"], function=None, from_start=True)


@pytest.mark.skipif(bool(core.gpus()), reason="there is a GPU")
def test_without_a_gpu(cli):
    done = cli("profile", "matmul", "--shape", "8x8,8x8")
    assert (done.returncode, "needs no GPU" in done.stderr) == (2, True)


def test_an_unknown_operator(cli):
    done = cli("profile", "matmull")
    assert (done.returncode, "matmull" in done.stderr) == (2, True)


def test_the_call_that_is_profiled():
    call = Call("linear", "x=3x8,weight=5x8,activation=relu", "float16", "cpu", "cpu", 0)
    result = Call(**json.loads(call.command()[-1])).prepare()()
    assert (result.shape, str(result.dtype), result.min()) == ((3, 5), "torch.float16", 0)


def test_the_profiled_program_explains_a_wrong_call():
    command = Call("matmul", "3x8,5x8", None, None, "cpu", 0).command()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("matmul") and "Traceback" not in done.stderr


@pytest.mark.gpu
def test_nsight_compute_itself(cli):
    assert find_tool("ncu"), "Nsight Compute is not installed"
    done = cli("profile", "matmul", "--shape", "4096x4096,4096x4096", "--dtype", "bfloat16", "--json")
    assert done.returncode == 0, done.stderr
    launch = json.loads(done.stdout)["launches"][0]
    assert launch["figures"].keys() == profile.METRICS.keys()
    assert launch["stalls"].keys() == profile.STALLS.keys()
    assert launch["figures"]["tensor_core_percent"] > 20
    assert 2 * 4096**3 / launch["figures"]["nanoseconds"] < 3e6  # GFLOP/s
