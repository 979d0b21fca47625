"""What a command writes replaces only an earlier output of its kind."""

import os
import resource
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from opsmith._cli import app
from opsmith._harness.bench import records, session
from opsmith._runtime.outputs import Output

ENTRY = '[[groups.g]]\noperator = "matmul"\ntensors = {{ a = [{}, 4], b = [4, 4] }}\n'
OPERATOR = '#include <opsmith/operator.h>\nconst opsmith::Operator op("shipped_twice", {}, nullptr);\n'
COMMANDS = {
    "export": ["tune", "w.toml", "--device=cpu", "--export"],
    "record": ["bench", "w.toml", "--device=cpu", "--rounds=3", "--no-tune", "--record"],
    "report": ["report", "matmul", "--device=cpu", "--html"],
}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    Path("w.toml").write_text("version = 1\n" + ENTRY.format(2) + ENTRY.format(3))


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def note(path):
    return Output(path, "a note", lambda path: path.read_bytes().startswith(b"note"))


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("w.toml", "exists and isn't"),
        ("missing/../w.toml", "exists and isn't"),
        ("soft", "exists and isn't"),
        ("hard", "exists and isn't"),
        ("other.json", "exists and isn't"),
        ("locked", "is read-only"),
        ("closed/new", "is read-only"),
        ("closed", "is a folder"),
        ("w.toml/new", "Not a directory"),
        ("loop", "symbolic links"),
        ("/dev/fd/999", "isn't open for writing"),
    ],
)
def test_a_path_is_refused_before_the_work(command, path, cause):
    Path("soft").symlink_to("w.toml")
    Path("hard").hardlink_to("w.toml")
    Path("loop").symlink_to("loop")
    Path("other.json").write_text('{"version": 1, "format": 1}\n')
    Path("locked").touch(0o444)
    Path("closed").mkdir(0o555)
    before = {file: file.read_bytes() for file in Path().iterdir() if file.is_file()}
    ran = run(*COMMANDS[command], path)
    assert cause in str(ran.exception) and not ran.stdout and not Path("cache").exists()
    assert {file: file.read_bytes() for file in Path().iterdir() if file.is_file()} == before


@pytest.mark.parametrize("command", ["export", "record"])
def test_an_earlier_output_is_replaced_unless_more_was_added(command):
    assert [run(*COMMANDS[command], "out").exit_code for _ in range(2)] == [0, 0]
    assert {path.name for path in Path().iterdir()} - {"cache"} == {"out", "w.toml"}
    Path("out").write_text(text := Path("out").read_text() + "my remarks\n")
    assert "exists and isn't" in str(run(*COMMANDS[command], "out").exception)
    assert Path("out").read_text() == text


def test_a_wheel_replaces_only_one_of_its_own():
    Path("mine.cpp").write_text(OPERATOR)
    assert [run("build", "mine.cpp").exit_code for _ in range(2)] == [0, 0]
    (wheel,) = Path("dist").iterdir()
    wheel.write_text("another tool's")
    assert "exists and isn't" in str(run("build", "mine.cpp").exception)


def test_an_empty_store_leaves_an_export(monkeypatch):
    run(*COMMANDS["export"], "out")
    monkeypatch.setenv("OPSMITH_CACHE", "empty")
    ran = run("tune", "--export", "out")
    assert (ran.exit_code, "left as it is" in ran.stdout, Path("out").read_text().count("\n")) == (1, True, 2)


def test_a_run_that_is_cut_short_leaves_the_earlier_record(monkeypatch):
    run(*COMMANDS["record"], "old.json")
    race = session.Session._race

    def stop_at_the_second(self, pending):
        if self.record.races:
            raise KeyboardInterrupt
        return race(self, pending)

    monkeypatch.setattr(session.Session, "_race", stop_at_the_second)
    for name in ("old.json", "new.json"):
        assert run(*COMMANDS["record"], name).exit_code != 0
    counts = {path.name: len(records.read(path).races) for path in Path().glob("*.json")}
    assert counts == {"old.json": 2, "old.partial.json": 1, "new.json": 1}


def test_a_pipe_gets_one_whole_record():
    os.mkfifo("pipe")
    with subprocess.Popen(["cat", "pipe"], stdout=subprocess.PIPE) as reader:
        assert run(*COMMANDS["record"], "pipe").exit_code == 0
        Path("copy").write_bytes(reader.communicate()[0])
    assert len(records.read(Path("copy")).races) == 2 and Path("pipe").is_fifo()


def test_standard_output_gets_the_export_alone_after_what_it_had():
    with Path("log").open("w") as log:
        print("earlier", file=log, flush=True)
        command = [sys.executable, "-m", "opsmith", *COMMANDS["export"], "/dev/stdout"]
        subprocess.run(command, stdout=log, stderr=subprocess.DEVNULL, check=True)
        print("later", file=log)
    assert [line[:2] for line in Path("log").read_text().splitlines()] == ["ea", '{"', '{"', "la"]


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize("text", [b"note", b"note that is longer"])
def test_links_and_modes_stay(link, text):
    (file := Path("f" * 255)).write_text("note: old")
    file.chmod(0o640)
    link(Path("link"), file)
    note("link").write(text)
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (text, 0o640)
    assert file.samefile("link")


@pytest.mark.parametrize("has_two_names", [False, True])
def test_a_failed_or_empty_write_leaves_the_file(has_two_names):
    Path("file").write_text("note: old")
    if has_two_names:
        Path("link").hardlink_to("file")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            note("file").write(b"note" * 100)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="nothing to write"):
        note("file").write(b"")
    assert Path("file").read_text() == "note: old" and not list(Path().glob(".*"))


def test_a_file_that_appears_during_the_work_is_left():
    output = note("file")
    Path("file").write_text("someone else's")
    with pytest.raises(ValueError, match="isn't a note"):
        output.write(b"note")


def test_new_leaves_a_folder_that_is_named_through_a_missing_one():
    Path("mine").mkdir()
    Path("mine/spec.py").write_text("mine")
    assert run("new", "missing/../mine").exit_code != 0
    assert Path("mine/spec.py").read_text() == "mine"
