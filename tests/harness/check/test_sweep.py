"""scripts/sweep.py, on the CPU kernels, and the digests that decide what it runs."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from opsmith._runtime.native import core

ROOT = Path(__file__).parents[3]


def sweep(results, *options):
    command = [sys.executable, ROOT / "scripts/sweep.py", "--results", results, *options]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout.splitlines()


def test_a_sweep_runs_only_what_has_no_current_entry(tmp_path):
    narrow, record = ("--device", "cpu", "--only", "quantize_rows"), tmp_path / "verified.jsonl"
    status, output = sweep(tmp_path, *narrow)
    assert (status, output[0]) == (0, "check quantize_rows cpu: passed")
    assert sweep(tmp_path, *narrow)[1][0].startswith("0 ran")

    record.write_text(json.dumps(json.loads(record.read_text()) | {"digest": "older"}))
    assert sweep(tmp_path, *narrow, "--stale") == (0, ["quantize_rows cpu: check"])


def test_a_task_that_stalls_fails_and_is_not_recorded_as_passed(tmp_path):
    status, output = sweep(tmp_path, "--device", "cpu", "--only", "quantize_rows", "--timeout", "0")
    assert (status, output.count("it was still running after 0 s")) == (1, 3)
    assert json.loads((tmp_path / "verified.jsonl").read_text())["passed"] == []


@pytest.fixture(scope="module")
def built():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "scripts")
        digests = importlib.import_module("digests")
    return digests, {path.relative_to(ROOT): code for path, code in digests.machine_code().items()}


@pytest.fixture
def changed_by(built, tmp_path, monkeypatch):
    """Gives the kernels and groups whose digests differ after a change to one file of a copy of the tree."""
    digests, machine_code = built
    shutil.copytree(ROOT / "ops", tmp_path / "ops")
    code = {tmp_path / path: digest for path, digest in machine_code.items()}
    monkeypatch.setattr(digests, "ROOT", tmp_path)
    monkeypatch.setattr(digests, "machine_code", lambda: code)

    def everything():
        for function in (digests._source, digests._direct_needs, digests._in_tree):
            function.cache_clear()
        kernels = (k for k in core.find_operator("sparse_linear").kernels() if not k.source)
        return {kernel.name: digests.of_kernel(kernel) for kernel in kernels} | digests.of_groups()

    def change(file, text=None):
        before, path = everything(), tmp_path / file
        if text is None:
            code[path] += "recompiled"
        else:
            path.write_text(path.read_text() + text)
        return {name for name, digest in everything().items() if digest != before[name]}

    return change


PRUNED_GROUPS = {"pruned.block", "pruned.mixed", "pruned.two_four", "pruned.unstructured", "pruned.decode"}


def test_a_change_makes_stale_just_what_it_may_affect(changed_by):
    assert changed_by("ops/pruned/kernels/blocks.cu") == {"cute.blocks", *PRUNED_GROUPS}
    assert changed_by("ops/pruned/kernels/blocks.cu", "// A comment.\n") == set()
    bundled = {"cute.hopper_blocks", "cute.hopper_columns", *PRUNED_GROUPS}
    assert changed_by("ops/pruned/row_group_gemm.cuh", "int more;\n") == bundled
    assert {"cute.blocks", "cuda.fine"} < changed_by("ops/pruned/cases.py", "more = 1\n")
    through_children = changed_by("ops/matmul/kernels/cute_hopper.cu")
    assert {"matmul.large", "conv.dense", "pruned.block"} < through_children
    assert through_children.isdisjoint({"spmm.small", "cute.blocks"})


def test_python_source_reads_the_same_under_every_release(built, tmp_path):
    (tmp_path / "some.py").write_text("def f():\n    return f\"{x['k']:>{n}}\"\n")
    name = "FormattedValue(value=Name(id='n',ctx=Load()),conversion=-1)"
    item = "Subscript(value=Name(id='x',ctx=Load()),slice=Constant(value='k'),ctx=Load())"
    text = f"f[FormattedValue(value={item},conversion=-1,format_spec=f[Constant(value='>'),{name}])]"
    function = f"FunctionDef(name='f',args=arguments(),body=[Return(value={text})])"
    assert built[0]._source(tmp_path / "some.py") == f"Module(body=[{function}])"


def test_a_task_is_tried_again_only_if_memory_ran_out(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    tasks = importlib.import_module("sweep_tasks")
    messages = iter(["CUDA out of memory", "wrong-values", "never reached"])
    monkeypatch.setattr(
        tasks, "_run_once", lambda *_: tasks.Outcome(frozenset(), frozenset(), next(messages))
    )
    assert tasks.run(None, 1).message == "wrong-values"
