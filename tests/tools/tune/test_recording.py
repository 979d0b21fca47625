import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import opsmith
import opsmith.spec
from opsmith._harness import workload_file
from opsmith._tools.tune import autotune

STORED = "the stored winner"


def recorded(path):
    return workload_file.read(path)


def awkward_calls(device):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=device)

    c, residual, half = ones(8, 8), ones(4, 8), ones(65, dtype=torch.float16)
    z = ones(4, 4, dtype=torch.complex64)
    calls = [
        (opsmith.matmul, (ones(3, 4, 16)[..., ::2], ones(1, 8).expand(8, 8)), {"precision": "tf32"}),
        (opsmith.matmul, (half[1:].view(8, 8), half[:64].view(8, 8).T), {"out_dtype": "float32"}),
        (opsmith.matmul, (ones(8), ones(8)), {}),
        (opsmith.matmul, (ones(8, 8), ones(8, 8)), {"out": ones(8, 11)[:, 2:10]}),
        (opsmith.addmm, (c, ones(8, 8), ones(8, 8)), {"beta": 0.25, "alpha": -3, "out": c}),
        (opsmith.addmm, (z, z, z), {"alpha": 1 + 2j}),
        (
            opsmith.linear,
            (ones(4, 8), c, ones(8)),
            {"activation": "gelu", "residual": residual, "out": residual},
        ),
    ]
    backwards = np.ones((8, 8), np.float32)[::-1]
    return [*calls, (opsmith.matmul, (backwards, backwards), {})] if device == "cpu" else calls


def test_tuning_a_recording_serves_the_very_calls_that_made_it(device, tmp_path):
    calls = awkward_calls(device)
    with opsmith.recording(tmp_path / "calls.toml"):
        for function, arguments, options in calls * 2:
            function(*arguments, **options)
    entries = recorded(tmp_path / "calls.toml")
    assert len(entries) == len(calls)
    assert (entries[4].case.given["beta"], entries[4].case.given["out"]) == (0.25, opsmith.spec.SameAs("c"))
    assert {autotune.run(entry, device).status for entry in entries} == {"tuned"}
    for function, arguments, options in calls:
        assert opsmith.explain(function, *arguments, **options).plan.why == STORED


def test_it_takes_known_problems_other_threads_and_modes_but_not_children(contest, tmp_path):
    a = torch.ones(8, 8)
    opsmith.matmul(a, a)
    with opsmith.recording(tmp_path / "calls.toml"):
        opsmith.matmul(a, a)
        with opsmith.deterministic():
            opsmith.matmul(a, a)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(contest.contest_twice, a[0], a).result()
    opsmith.linear(a, a)
    found = [(entry.operator, entry.deterministic) for entry in recorded(tmp_path / "calls.toml")]
    assert found == [("matmul", False), ("matmul", True), ("contest_twice", False)]


def test_recordings_nest(tmp_path):
    a = torch.ones(8, 8)
    with opsmith.recording(tmp_path / "outer.toml"):
        with opsmith.recording(tmp_path / "inner.toml"):
            opsmith.matmul(a, a)
        opsmith.linear(a, a)
    assert [entry.operator for entry in recorded(tmp_path / "inner.toml")] == ["matmul"]
    assert [entry.operator for entry in recorded(tmp_path / "outer.toml")] == ["linear"]


def test_processes_that_crash_share_a_file_named_by_the_environment(start_python, tmp_path):
    program = """
        import os
        os.chdir("/")
        for size in (2, 3, int(sys.argv[1])):
            opsmith.matmul(square(size), square(size))
        os._exit(3)
    """
    path = tmp_path / "calls.toml"
    processes = [start_python(program, size, OPSMITH_RECORD=os.path.relpath(path)) for size in (4, 5, 6)]
    assert [process.wait() for process in processes] == [3] * 3
    assert sorted(entry.case.given["a"].shape[0] for entry in recorded(path)) == [2, 3, 4, 5, 6]


def multiply(sizes):
    a = np.ones((100, 100), np.float32)
    for size in sizes:
        opsmith.matmul(a[: size % 100 + 1, :1], a[:1, : size // 100 + 1])


def test_blocks_may_end_in_any_order(tmp_path):
    first, second = opsmith.recording(tmp_path / "first"), opsmith.recording(tmp_path / "second")
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    multiply([1])
    second.__exit__(None, None, None)
    multiply([2])
    assert [len(recorded(tmp_path / name)) for name in ("first", "second")] == [0, 1]


def test_a_file_that_was_rewritten_is_read_again(tmp_path):
    for name, sizes in [("a", [1]), ("b", [2, 3, 4])]:
        with opsmith.recording(tmp_path / name):
            multiply(sizes)
    (tmp_path / "a").write_bytes((tmp_path / "b").read_bytes())
    with opsmith.recording(tmp_path / "a"):
        multiply([1, 2])
    assert [entry.case.given["a"].shape[0] for entry in recorded(tmp_path / "a")] == [3, 4, 5, 2]


@pytest.mark.parametrize("per_block", [1, 4000])
def test_it_takes_linear_time(tmp_path, per_block):
    def seconds(count):
        start = time.process_time()
        for first in range(0, count, per_block):
            with opsmith.recording(tmp_path / str(count)):
                multiply(range(first, min(first + per_block, count)))
        return time.process_time() - start

    assert seconds(4000) < 30 * seconds(400)


def test_a_pipe_gets_a_whole_file(run_python, tmp_path):
    program = "for size in (2, 3, 2): opsmith.matmul(square(size), square(size))"
    (tmp_path / "piped").write_text(run_python(program, OPSMITH_RECORD="/dev/stdout")[0])
    assert len(recorded(tmp_path / "piped")) == 2


def test_other_files_are_left_alone(tmp_path):
    (notes := tmp_path / "notes.toml").write_text("version = 1\n")
    (locked := tmp_path / "locked.toml").touch(0o444)
    os.mkfifo(tmp_path / "pipe")
    for path, cause in [
        (locked, "read-only|Permission denied"),
        (tmp_path / "pipe", "nothing is reading it"),
        (notes, "other than a recording"),
        (tmp_path, "Is a directory"),
        (tmp_path / "missing" / "calls.toml", "No such file"),
        ("", "must name a file"),
    ]:
        with pytest.raises(ValueError, match=cause), opsmith.recording(path):
            pass
    assert notes.read_text() == "version = 1\n"
