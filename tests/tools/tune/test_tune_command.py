import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

CONTEST = Path(__file__).with_name("contest.cu")
COMMAND = [sys.executable, "-m", "opsmith", "tune"]


def tune(*arguments, status=0, **environment):
    command = [*COMMAND, *map(str, arguments), "--device=cpu", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=120)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout or "{}") | {"messages": done.stderr}


def statuses(report):
    return [result["status"] for result in report["results"]]


def workload(folder, *entries):
    (path := folder / "problems.toml").write_text(f"version = 1\ngroups.all = [{', '.join(entries)}]")
    return path


def matmul(m, k=8):
    return f'{{ operator = "matmul", tensors = {{ a = [{m}, {k}], b = [8, 8] }} }}'


def contest(rows):
    return f'{{ operator = "contest", tensors = {{ c = [{rows}], x = [{rows}, 64] }} }}'


def test_a_workload_file_is_tuned_once_unless_asked_again(tmp_path):
    path = workload(tmp_path, matmul(1), matmul(2), matmul(1), matmul(0))
    first = tune(path)
    assert statuses(first) == ["tuned", "tuned", "empty"]
    assert "[2/3] matmul a=2x8 b=8x8 float32: cpu at" in first["messages"]
    assert statuses(tune(path)) == ["stored", "stored", "empty"]
    assert statuses(tune(path, "--again")) == ["tuned", "tuned", "empty"]


def test_an_operator_is_tuned_at_a_shape():
    (result,) = tune("matmul", "--shape=4x8,8x2", "--dtype=float16")["results"]
    assert (result["status"], result["winner"]) == ("tuned", "cpu")
    assert "float16" in result["name"]


def test_a_bad_entry_costs_only_itself(tmp_path):
    report = tune(workload(tmp_path, matmul(1, k=7), contest(8), matmul(2)), status=2)
    assert statuses(report) == ["invalid", "invalid", "tuned"]
    assert "7 and 8" in report["results"][0]["error"]
    assert "no operator 'contest'" in report["results"][1]["error"]


def test_a_wrong_kernel_of_a_loaded_operator_is_a_finding(tmp_path):
    report = tune(CONTEST, "--workloads", workload(tmp_path, matmul(1), contest(13)), status=1)
    assert statuses(report) == ["tuned"]
    assert "opsmith: warning: left out of the race" in report["messages"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to tune"),
        (["missing.toml"], "missing.toml"),
        (["matmul", "--group=x"], "need a workload file"),
    ],
)
def test_wrong_use(arguments, cause):
    assert cause in tune(*arguments, status=2)["messages"]


def test_results_that_cannot_be_kept_are_a_finding(tmp_path):
    path = workload(tmp_path, matmul(1))
    assert "can't write" in tune(path, status=1, OPSMITH_CACHE=str(path))["messages"]
    assert tune(path, "--export", tmp_path / "saved.jsonl", OPSMITH_CACHE=str(path))["exported"] == 1


def test_stores_are_exported_and_merged(tmp_path):
    path, export = workload(tmp_path, matmul(1), matmul(2), matmul(3)), tmp_path / "export.jsonl"
    assert tune(path, "--export", export)["exported"] == 3
    elsewhere = {"OPSMITH_CACHE": str(tmp_path / "elsewhere")}
    (copy := tmp_path / "copy.jsonl").write_text(export.read_text(), encoding="utf-16", newline="\r\n")
    report = tune(path, "--merge", copy, **elsewhere)
    assert (report["merged"][0]["added"], statuses(report)) == (3, ["stored"] * 3)

    tune(path, "--again", **elsewhere)
    assert tune("--merge", export, **elsewhere)["merged"][0]["kept"] == 3

    first, second, third = export.read_bytes().splitlines()
    copy.write_bytes(b"\n".join([first, second[:40] + b"\xff\0", third]))
    report = tune("--merge", copy, status=1, OPSMITH_CACHE=str(tmp_path / "third"))
    assert (report["merged"][0]["added"], report["merged"][0]["unusable"]) == (2, 1)
    assert "ignoring line 2 of" in report["messages"]


def test_an_interrupted_run_keeps_what_it_found(tmp_path, store):
    command = [*COMMAND, CONTEST, "--device=cpu", "--kernel=steady"]
    command += ["--workloads", workload(tmp_path, contest(8), contest(99))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("[1/2]")
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) != 0
    assert len(list(store.rglob("*.json"))) == 1


def test_two_ranks_share_the_problems_and_merge_their_stores(tmp_path):
    path = workload(tmp_path, *map(matmul, range(1, 6)))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Each rank has a cache of its own, as on two machines.
    launch = ["sh", "-c", 'OPSMITH_CACHE="$OPSMITH_CACHE$RANK" exec "$@"', "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    done = subprocess.run(
        [
            *torchrun,
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
            *launch,
            *COMMAND,
            path,
            "--device=cpu",
            "--json",
        ],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert statuses(report) == ["tuned"] * 5
    assert [result["rank"] for result in report["results"]] == [0, 1, 0, 1, 0]
    for rank in "01":
        assert statuses(tune(path, OPSMITH_CACHE=os.environ["OPSMITH_CACHE"] + rank)) == ["stored"] * 5
