"""Runs each page's Python blocks and `opsmith` commands in order, in a folder of its own.

Every example runs unless manual_notes.py gives a reason. A C++ block is built only if a note saves it as a
file. Other programs in a shell block, such as make and pip, aren't run.
"""

import ast
import doctest
import os
import re
import shlex
import shutil

import pytest
import typer
from manual import PAGES, ROOT, blocks_of, examples_of
from manual_notes import NOTES, Notes
from manual_reader import Reader

from opsmith._cli import app
from opsmith._harness import workload_file
from opsmith._runtime.native import core

EXAMPLES = {name: found for name, page in PAGES.items() if (found := examples_of(page))}


def notes_on(name):
    return NOTES.get(name, Notes())


def about(example, words):
    return [each for each in words if each in example.text]


def runnable(name, device):
    notes = notes_on(name)
    left_out = [*notes.not_run, *(notes.needs_gpu if device == "cpu" else ())]
    return [example for example in EXAMPLES[name] if not about(example, left_out)]


def runs():
    for name in EXAMPLES:
        if runnable(name, "cpu"):
            yield name, "cpu"
        if notes_on(name).needs_gpu or any('"cuda"' in example.text for example in runnable(name, "cuda")):
            yield pytest.param(name, "cuda", marks=pytest.mark.gpu)


def edited(text, edits):
    for old, new in edits.items():
        text = text.replace(old, new)
    return text


def has_shown_lines(printed, shown):
    """In order. `...` stands for any text, and so does the end of a line."""
    wanted = "...".join(["", *(" ".join(line.split()) for line in shown.splitlines()), ""])
    return doctest.OutputChecker().check_output(wanted, " ".join(printed.split()), doctest.ELLIPSIS)


@pytest.mark.parametrize("name, device", list(runs()))
def test_page(name, device, tmp_path):
    notes = notes_on(name)
    if device == "cuda" and notes.needs_hopper and not any(gpu["hopper"] for gpu in core.gpus()):
        pytest.skip("no Hopper GPU")
    edits = notes.on_cpu if device == "cpu" else {}
    for folder in ("examples", "benchmarks", "tests/tools/inspect/kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    environment = os.environ | {"OPSMITH_CACHE": str(tmp_path / ".cache")}
    if device == "cpu":
        # Inductor would spend half a minute on trying the processor's vector instructions.
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
        (tmp_path / "examples/rms_norm/kernels/cuda.cu").unlink()  # tests/jit builds it

    with Reader(tmp_path, environment) as reader:
        for example in runnable(name, device):
            place = f"{PAGES[name].name}:{example.line}"
            if about(example, notes.in_new_process):
                reader.restart_python()
            for words in about(example, notes.before):
                reader.python(edited(notes.before[words], edits), f"<before {place}>")
            if example.is_command:
                status, printed = reader.command(edited(example.text, edits))
                assert status == len(about(example, notes.finds_a_fault)), f"{place}\n{printed}"
            else:
                printed = reader.python(edited(example.text, edits), PAGES[name], example.line)
            if device == "cpu":  # which is where the pages' outputs come from
                shown = edited(example.shown, edits).replace("/home/you", str(tmp_path))
                assert has_shown_lines(printed, shown), f"{place} shows\n{shown}\nbut it printed\n{printed}"


@pytest.mark.parametrize("name", EXAMPLES)
def test_even_the_examples_that_do_not_run_here_are_well_formed(name):
    commands = typer.main.get_command(app).commands
    for example in EXAMPLES[name]:
        if example.is_command:
            command, *arguments = shlex.split(example.text.partition("opsmith ")[2])
            commands[command].make_context(command, arguments)
        else:
            ast.parse(example.text)


@pytest.mark.parametrize("name", NOTES)
def test_no_note_has_outlived_its_example(name):
    notes = NOTES[name]
    texts = [example.text + example.shown for example in EXAMPLES[name]]
    kinds = notes.before, notes.needs_gpu, notes.not_run, notes.in_new_process, notes.finds_a_fault
    for words in (words for kind in kinds for words in kind):
        assert any(words in text for text in texts), words
    for words in notes.on_cpu:
        assert any(words in text for text in (*texts, *notes.before.values())), words


def test_the_workload_example_can_be_read(tmp_path):
    (block,) = (content for _, language, content in blocks_of(PAGES["formats"]) if language == "toml")
    (tmp_path / "example.toml").write_text(block)
    entries = workload_file.read(tmp_path / "example.toml", ["decoder"])
    assert [entry.operator for entry in entries] == re.findall(r'operator = "(\w+)"', block)
