import json
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import opsmith
from opsmith._runtime.native import core

STORED = "the stored winner"
NEWCOMER = Path(__file__).with_name("newcomer.cpp")


def square(size):
    return np.ones((size, size), np.float32)


def tune(*sizes):
    with opsmith.tuning():
        for size in sizes:
            assert (opsmith.matmul(square(size), square(size)) == size).all()


def is_stored(size):
    core.forget_plans()
    return opsmith.explain(opsmith.matmul, square(size), square(size)).plan.why == STORED


def files(store):
    return sorted(store.rglob("*.json"))


def rewrite(path, **changes):
    """Edits an entry, and seals it as the manual says."""
    fields = json.loads(path.read_text()) | changes
    del fields["checksum"]
    value = 0xCBF29CE484222325
    for byte in json.dumps(fields, sort_keys=True, separators=(",", ":")).encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    path.write_text(json.dumps(fields | {"checksum": f"{value:016x}"}))


def test_a_second_process_uses_the_winner_without_racing(run_python, store):
    program = "with opsmith.tuning(): opsmith.matmul(square(8), square(8))"
    assert "raced" in run_python(program, OPSMITH_LOG="1")[1]
    before = [path.read_bytes() for path in files(store)]
    _, log = run_python(program, OPSMITH_LOG="1")
    assert "raced" not in log and f"-> cpu ({STORED})" in log
    assert [path.read_bytes() for path in files(store)] == before


@pytest.mark.timing
def test_an_entry_holds_the_problem_and_real_configurations(contest, store):
    with opsmith.tuning():
        contest.contest(np.ones(8, np.float32), square(8))
    (path,) = files(store)
    entry = json.loads(path.read_text())
    assert (entry["format"], entry["device"]) == (1, "cpu")
    assert entry["problem"].startswith("contest(c=float32[8], x=float32[8,8], precision=highest")
    assert [place["config"] for place in entry["ranking"][:2]] == ["delay=120,atomics=1", "delay=300"]
    assert entry["ranking"][0]["nanoseconds"] == pytest.approx(120e3, rel=0.5)


def test_a_likeness_is_never_taken_for_a_path(store):
    tune(8)
    (path,) = files(store)
    rewrite(path, likeness="../../outside")
    with pytest.warns(RuntimeWarning, match="likeness is malformed"):
        assert core.merge_into_store(path.read_bytes(), b"a file") == (0, 0, 1)


def test_the_whole_problem_is_the_key():
    tune(8)
    a = square(8)
    assert opsmith.explain("matmul", a.copy(), a).plan.why == STORED
    shifted = np.ones(65, np.float32)[1:].reshape(8, 8)
    for arguments, options in [
        ((a.T, a), {}),
        ((shifted, a), {}),
        ((a.astype("f8"), a.astype("f8")), {}),
        ((a, a), {"precision": "tf32"}),
        ((a, a), {"out": square(8).T}),
    ]:
        assert opsmith.explain("matmul", *arguments, **options).plan.why != STORED


@pytest.mark.parametrize(
    "change",
    [
        {"device": "NVIDIA GeForce RTX 3090, sm_86, 82 SMs"},
        {"kernels": {"cpu": "0"}},
        {"libraries": {"cublas": "12.0.0"}},
        {"ranking": [{"kernel": "retired", "config": "", "nanoseconds": 1}]},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.filterwarnings("error")
def test_stale_entries_are_ignored_in_silence_and_raced_again(store, change):
    tune(8)
    rewrite(files(store)[0], time=1)
    assert is_stored(8)
    rewrite(files(store)[0], **change)
    assert not is_stored(8)
    tune(8)
    assert is_stored(8)


def test_a_stored_configuration_that_no_longer_plans_is_passed_over(contest, store):
    arguments = np.ones(8, np.float32), square(8)
    with opsmith.tuning():
        contest.contest(*arguments)
    rewrite(files(store)[0], ranking=[{"kernel": "quick.cpu", "config": "gone=1", "nanoseconds": 1}])
    core.forget_plans()
    assert opsmith.explain(contest.contest, *arguments).plan.why == "the best estimate"
    with opsmith.tuning():
        assert opsmith.explain(contest.contest, *arguments).plan.why == "the winner of a race"


def test_editing_a_loaded_kernel_retires_its_results(contest, run_python):
    program = """
        module = opsmith.load(sys.argv[1])
        for edit, enabled in ((1, True), (1, False), (2, False)):
            opsmith.load(sys.argv[2], defines={"EDIT": edit})
            with opsmith.tuning(enabled):
                print(opsmith.explain(module.contest, square(8)[0], square(8), kernel="newcomer").plan.why)
    """
    output, _ = run_python(program, NEWCOMER.with_name("contest.cu"), NEWCOMER)
    assert output.splitlines() == ["the winner of a race", STORED, "forced"]


@pytest.mark.timing
def test_a_new_kernel_runs_once_it_has_won_and_is_not_missed_elsewhere(contest, run_python):
    with opsmith.tuning():
        contest.contest(square(8)[0], square(8))
    program = """
        module = opsmith.load(sys.argv[1])
        opsmith.load(sys.argv[2])
        for enabled in (False, True, False):
            with opsmith.tuning(enabled):
                print(opsmith.explain(module.contest, square(8)[0], square(8)).plan.kernel)
    """
    output, _ = run_python(program, NEWCOMER.with_name("contest.cu"), NEWCOMER)
    assert output.split() == ["loose.cpu", "newcomer", "newcomer"]
    core.forget_plans()
    assert opsmith.explain(contest.contest, square(8)[0], square(8)).plan.kernel != "newcomer"


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "binary": lambda data: bytes(range(256)),
    "one digit": lambda data: data.replace(b'"nanoseconds":', b'"nanoseconds":1'),
    "wrong type": lambda data: data.replace(b'"ranking":', b'"ranking":7,"x":'),
    "not an object": lambda data: b"[1, 2]",
    "deep": lambda data: b'{"ranking":' + b"[" * 200_000 + b"]" * 200_000 + b"}",
    "later format": lambda data: data.replace(b'"format":1', b'"format":2'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_costs_only_the_damaged_entry(store, damage):
    tune(8)
    (path,) = files(store)
    tune(9, 10)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.warns(RuntimeWarning, match=f"damaged tuning result .*{path.name}"):
        assert [is_stored(size) for size in (8, 9, 10)] == [False, True, True]
    tune(8)
    assert is_stored(8)


@pytest.mark.filterwarnings("error")
def test_eight_writers_some_killed_lose_nothing_that_was_finished(start_python):
    program = """
        from opsmith._runtime.native import core
        for size in [2, 3, *range(4 + int(sys.argv[1]), 60, 8)]:
            core.autotune(core.find_operator("matmul"), square(size), square(size))
            print(size, flush=True)
    """
    writers = [start_python(program, index) for index in range(8)]
    finished = []
    for index, writer in enumerate(writers[:4]):
        finished += [writer.stdout.readline() for _ in range(index + 2)]
        time.sleep(index / 300)
        writer.kill()
    for writer in writers:
        finished += writer.stdout.readlines()
        assert writer.stderr.read() == ""
    assert [writer.wait() for writer in writers[4:]] == [0] * 4
    assert writers[0].wait() == -signal.SIGKILL
    sizes = set(map(int, finished))
    assert len(sizes) >= 2 + 4 * 7
    assert all(is_stored(size) for size in sizes)


@pytest.mark.filterwarnings("error")
def test_a_killed_writers_draft_is_ignored(store):
    tune(8)
    (path,) = files(store)
    path.with_name(f"{path.name}.1-2.tmp").write_text('{"format"')
    assert is_stored(8)
    assert core.export_store().count(b"\n") == 1


@pytest.mark.skipif(os.geteuid() == 0, reason="permissions don't bind root")
def test_a_read_only_cache_still_serves(store):
    tune(8)
    folders = [store.parent, store, *store.rglob("*/")]
    try:
        for folder in folders:
            folder.chmod(0o555)
        assert is_stored(8)
        with pytest.warns(RuntimeWarning, match="can't write tuning results.*Permission denied"):
            tune(9)
        assert is_stored(9) and len(files(store)) == 1
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_winners_last_for_the_process_if_the_cache_is_not_a_folder(store):
    store.write_text("a file")
    with pytest.warns(RuntimeWarning, match="only as long as this process") as warned:
        tune(8, 9)
    assert len(warned) == 1
    assert is_stored(8) and is_stored(9)


def test_the_default_folder_is_the_xdg_cache(monkeypatch, tmp_path):
    monkeypatch.delenv("OPSMITH_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    tune(8)
    assert len(files(tmp_path / "xdg" / "opsmith" / "tuning")) == 1


@pytest.mark.gpu
def test_a_gpus_entry_names_the_card_and_its_libraries(store):
    a = opsmith.generate([256, 256], "bfloat16", device="cuda")
    with opsmith.tuning():
        opsmith.matmul(a, a)
    entry = json.loads(files(store)[0].read_text())
    assert entry["device"].startswith(core.gpus()[0]["name"])
    assert entry["libraries"]["cublaslt"] == core.vendor_version(core.Vendor.cublaslt)
