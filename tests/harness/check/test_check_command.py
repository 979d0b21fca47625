import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from opsmith._cli import app
from opsmith._harness.check import sanitize
from opsmith._harness.check.request import Request
from opsmith._harness.check.supervise import Supervisor, checking_workers


def opsmith(*arguments):
    command = [sys.executable, "-m", "opsmith", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def check_json(*arguments):
    done = opsmith("check", *arguments, "--json")
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    result = json.loads(done.stdout)
    assert result["ok"] == (done.returncode == 0)
    return result


def kinds(result):
    return {failure["kernel"]: failure["kind"] for failure in result["failures"]}


def passed(result):
    return {s["kernel"]: s["checked"] for s in result["summaries"] if not s["failed"]}


def test_a_crash_and_a_hang_are_failures_and_the_rest_is_checked(wrong):
    result = check_json(wrong / "on_cpu.cpp", "--device", "cpu", "--kernel", "fatal", "--timeout", 5)
    assert kinds(result) == {"fatal.crashes": "crash", "fatal.hangs": "hang"}
    assert all(
        (failure["found_in"], failure["case"]) == ("x=1003", "x=128") for failure in result["failures"]
    )
    assert "signal 11" in result["failures"][0]["message"]
    assert passed(result) == {"fatal.only_prints": 6}


def test_several_processes_give_the_result_of_one(wrong):
    target = f"{wrong / 'products.py'}:leaves_the_last_columns"
    alone, shared = (check_json(target, "--like", "matmul", "--device", "cpu", "--jobs", n) for n in (1, 2))
    assert shared["summaries"] == alone["summaries"] and len(alone["summaries"]) == 3
    assert alone["failures"] and sorted(map(str, shared["failures"])) == sorted(map(str, alone["failures"]))


def test_a_process_with_no_dtype_doesnt_hide_a_crash(wrong):
    result = check_json(wrong / "on_cpu.cpp", "--device", "cpu", "--kernel", "fatal.crashes", "--jobs", 2)
    assert [failure["kind"] for failure in result["failures"]] == ["crash"]


@pytest.mark.gpu
def test_a_fault_on_the_gpu_is_a_failure_and_the_rest_is_checked(wrong):
    result = check_json(wrong / "on_gpu.cu", "--kernel", "fatal")
    assert kinds(result) == {"fatal.traps": "crash"}
    assert passed(result) == {"fatal.very_well": 2}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "tool"),
    [("subtle.reads_and_discards", "memcheck"), ("subtle.lacks_a_barrier", "racecheck"), ("right", None)],
)
def test_sanitize(wrong, kernel, tool):
    result = check_json(wrong / "on_gpu.cu", "--kernel", kernel, "--sanitize")
    assert kinds(result) == ({kernel: "sanitizer"} if tool else {}), result["failures"]
    assert all(failure["message"].startswith(tool) for failure in result["failures"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("operator", "case"),
    [
        ("sparse_linear", "x=16x2560,W=generated:two_four:rows=64:columns=2560"),
        (
            "sparse_attention",
            "1x1x16x128,1x1x320x128,1x1x320x128,mask=generated:two_four:rows=16:columns=320",
        ),
    ],
)
def test_threads_that_read_a_stage_are_done_before_it_is_refilled(operator, case):
    request = Request(operator, None, "cuda:0", ["bfloat16"], 0, kernel="cute", cases=[case])
    result = Supervisor(checking_workers("cuda:0"), 30).under_sanitizer(request, "racecheck").result()
    assert result.ok, str(result)


@pytest.mark.parametrize(
    ("target", "tool", "narrowed"),
    [("matmul", "racecheck", True), ("matmul", "memcheck", False), ("mine.cu", "racecheck", False)],
)
def test_only_racecheck_of_a_built_in_operator_skips_any_function(monkeypatch, target, tool, narrowed):
    commands = []
    monkeypatch.setattr(sanitize, "find_tool", lambda name: name)
    monkeypatch.setattr(Supervisor, "run", lambda _self, _collector, command: not commands.append(command))
    Supervisor(checking_workers("cuda:0"), 1).under_sanitizer(Request(target, None, "cuda:0", None, 0), tool)
    (command,) = commands
    assert ("--kernel-name-exclude" in command) == narrowed and "--kernel-name" not in command


def test_only_a_hazard_inside_cublas_is_passed_over(tmp_path):
    def hazard(function):
        return [
            f"Error: Race reported between Read access at {function}+0xaf0",
            f"and Write access at {function}+0x27e0 [8 hazards]",
        ]

    vendors = "nvjet_sm90_tst_64x8_64x16_1x2_h_bz_TNT"
    kept = [*hazard("scale(float *)"), "Invalid __global__ read of size 16 bytes", f"at {vendors}+0xaf0"]
    (path := tmp_path / "log").write_text(
        "".join(f"========= {line}\n" for line in hazard(vendors) * 5 + kept)
    )
    assert sanitize.Log(path).news().splitlines() == kept


def test_the_printed_command_reproduces_the_failure(wrong):
    target = f"{wrong / 'products.py'}:leaves_the_last_columns"
    first = opsmith("check", target, "--like", "matmul", "--device", "cpu", "--shape", "9x8x200", "--seed", 7)
    assert first.returncode == 1
    assert "last 8 columns, past the last whole 64-column tile" in first.stdout
    assert "X│" in first.stdout
    command = shlex.split(first.stdout.partition("reproduce: ")[2].splitlines()[0])
    assert command[:2] == ["opsmith", "check"]
    (failure,) = check_json(*command[2:])["failures"]
    assert (failure["kind"], failure["found_in"]) == ("unwritten-output", "a=1x1,b=1x65")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["matmul", "--shape", "4x5,6x7", "--device", "cpu"], "5 and 6, must be equal"),
        (["matmul", "--kernel", "absent", "--jobs", "2"], "kernel is 'absent'"),
        (["matmul", "--sanitize", "--device", "cpu"], "needs a GPU"),
    ],
)
def test_wrong_use(arguments, words):
    done = opsmith("check", *arguments)
    assert done.returncode == 2
    assert words in done.stderr and "Traceback" not in done.stderr


def test_a_check_imports_no_compiler_stack():
    """It would take longer than the check."""
    program = (
        "import sys, opsmith; result = opsmith.check('matmul', dtypes=['float32'], cases=['4x4x4']); "
        "print(result.ok, *{'sympy', 'torch._dynamo'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


def test_explain_shows_folding(device):
    arguments = ["explain", "matmul", "--shape", "4x10x128x32,32x128", "--device", device]
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 0, done.output
    assert "one 5120×32×128 product" in done.output
    (explanation,) = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).output)
    assert explanation["plan"]["kernel"] in explanation["accepted"]


def test_explain_finds_that_nothing_can_run():
    arguments = ["explain", "matmul", "--shape", "4x4x4", "--device", "cpu", "--kernel", "cpu:tile=3"]
    done = CliRunner().invoke(app, arguments)
    assert done.exit_code == 1
    assert "nothing can run it" in done.output
