"""A child that is forked while other threads are at work can do all that its parent can."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, threading, time, warnings, numpy as np, opsmith
warnings.simplefilter("ignore", DeprecationWarning)
ones = lambda *shape: np.ones(shape, np.float32)

def in_child(work, leave=os._exit):
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        leave(0)
    assert os.waitpid(child, 0)[1] == 0, "the child hung or failed"
"""


def run(program, folder, **environment):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(program)],
        cwd=folder,
        env=os.environ | {"OPSMITH_CACHE": str(folder / "cache")} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_tunes_records_and_prepares_whatever_was_locked(tmp_path):
    program = """
        A = opsmith.sparse.coo(np.arange(64), np.arange(64), ones(64), (64, 64))

        def work(size):
            with opsmith.tuning():
                assert opsmith.matmul(ones(size, 3), ones(3, 2))[0, 0] == 3
                assert opsmith.spmm(A, ones(64, size)).sum() == 64 * size

        def busy(size):
            while not finished:
                work(size := size + 2)

        finished = False
        threads = [threading.Thread(target=busy, args=(100 + i,), daemon=True) for i in range(2)]
        with opsmith.recording("calls.toml"):
            for thread in threads:
                thread.start()
            for size in range(1, 13):
                time.sleep(0.003)
                in_child(lambda: work(size))
            finished = True
            for thread in threads:
                thread.join()
    """
    run(program, tmp_path)
    assert all(f"shape = [{size},3]" in (tmp_path / "calls.toml").read_text() for size in range(1, 13))


def test_its_exit_doesnt_spoil_its_parents_build(tmp_path):
    (tmp_path / "op.cpp").write_text(
        '#include <opsmith/operator.h>\nconst opsmith::Operator op("forked", {}, nullptr);\n'
    )
    (compiler := tmp_path / "slow-c++").write_text(
        '#!/bin/sh\ntouch started\nuntil [ -e forked ]; do sleep 0.01; done\nexec c++ "$@"\n'
    )
    compiler.chmod(0o755)
    program = """
        thread = threading.Thread(target=lambda: print(opsmith.load("op.cpp").__all__))
        thread.start()
        while not os.path.exists("started"):
            time.sleep(0.01)
        in_child(lambda: None, leave=sys.exit)
        open("forked", "w").close()
        thread.join()
    """
    assert run(program, tmp_path, CXX=str(compiler)) == "['forked']\n"


def test_it_can_build_what_its_dead_parent_had_locked(tmp_path):
    program = """
        theirs, ours = (opsmith._core.BuildCache("builds", "name", "recipe") for _ in range(2))
        assert theirs.try_lock()
        if os.fork():
            os._exit(0)
        signal.alarm(30)
        while not ours.try_lock():
            time.sleep(0.01)
        print("locked")
    """
    assert run(program, tmp_path) == "locked\n"
