import os
import signal
import threading
import time
from pathlib import Path

import pytest

import opsmith
from opsmith._native import core


def test_unchanged_content_is_built_once(source, compiler):
    source.write(2).load()
    source.write(2).load()
    assert source.load_in_new_process().communicate()[0] == "2.0\n"
    assert source.write(3).factor() == 3
    assert source.write(2).factor() == 2
    assert compiler.runs == 2


@pytest.mark.parametrize("suffix", [".cpp", ".cu"])
def test_a_back_dated_header_is_noticed(source_at, tmp_path, suffix):
    source = source_at(tmp_path / f"op{suffix}").write("kFactor", '#include "outer.h"')
    (tmp_path / "outer.h").write_text('#include "inner $1 #é.h"\n')
    header = tmp_path / "inner $1 #é.h"
    header.write_text("constexpr float kFactor = 2;\n")
    before = header.stat()
    assert source.factor() == 2
    header.write_text("constexpr float kFactor = 3;\n")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert source.factor() == 3


def test_a_new_header_that_hides_another_is_noticed(source, tmp_path):
    source.write("kFactor", '#include "factor.h"')
    (tmp_path / "factor.h").write_text("constexpr float kFactor = 2;\n")
    assert source.factor(include_paths=[tmp_path]) == 2
    source.path.with_name("factor.h").write_text("constexpr float kFactor = 3;\n")
    assert source.factor(include_paths=[tmp_path]) == 3


def test_flags_and_the_compiler_are_in_the_key(source, compiler):
    source.write(2).load()
    source.load(cxx_flags=["-O1"])
    assert compiler.runs == 2
    compiler.path.write_text(compiler.path.read_text() + "# upgraded\n")
    source.load()
    assert compiler.runs == 3


def test_an_edit_during_the_build_is_not_lost(source, compiler):
    source.write("1002")
    compiler.after_compiling(f'grep -q 1002 "{source.path}" && sed -i s/1002/1003/ "{source.path}"; true')
    assert source.factor() == 1003
    assert compiler.runs == 2


def test_concurrent_processes_share_one_build(source, compiler):
    source.write(2)
    compiler.after_compiling("sleep 1")
    processes = [source.load_in_new_process() for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["2.0\n"] * 3
    assert compiler.runs == 1


def test_a_build_that_was_killed_can_be_repeated(source, compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    source.write(2)
    compiler.after_compiling("sleep 60")
    process = source.load_in_new_process(start_new_session=True)
    while not compiler.runs and process.poll() is None:
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    compiler.after_compiling("")
    assert source.factor() == 2


@pytest.mark.parametrize("suffix", [".so", ".inputs"])
def test_a_damaged_entry_is_built_again(source, compiler, tmp_path, suffix):
    source.write(2).load_in_new_process().communicate()
    (file,) = (tmp_path / "cache").rglob(f"*{suffix}")
    file.write_bytes(file.read_bytes()[:200])
    assert source.factor() == 2
    assert compiler.runs == 2


def test_only_recent_versions_are_kept(tmp_path):
    file = tmp_path / "input"
    cache = core.BuildCache(tmp_path / "cache", "name", "recipe")
    for version in range(20):
        file.write_text(str(version))
        assert cache.try_lock()
        assert cache.publish(file, [file]) == cache.find()
        cache.unlock()
    assert len(list(tmp_path.rglob("*.so"))) == 16


def test_a_cache_that_cannot_be_written_names_the_remedy(source, monkeypatch):
    monkeypatch.setenv("OPSMITH_CACHE", str(source.write(2).path))
    with pytest.raises(RuntimeError, match="set OPSMITH_CACHE"):
        source.load()


def test_a_built_library_loads_and_another_abi_is_refused(source, tmp_path):
    built = Path(source.write(2).load()._operator.binary).read_bytes()
    library = tmp_path / "built.so"
    library.write_bytes(built.replace(source.name.encode(), source.name.upper().encode()))
    assert source.factor(getattr(opsmith.load(library), source.name.upper())) == 2

    library.write_bytes(built.replace(b"opsmith_library_v1", b"opsmith_library_v7"))
    with pytest.raises(RuntimeError, match="built for version 7 of Opsmith's ABI, but this is version 1"):
        opsmith.load(library)
    library.write_bytes(built[: len(built) // 3])
    with pytest.raises(RuntimeError, match="is cut short"):
        opsmith.load(library)
    library.write_text("something else")
    with pytest.raises(RuntimeError, match="not an Opsmith library"):
        opsmith.load(library)


def test_a_full_cache_is_named_and_costs_nothing_built(source, compiler, tmp_path):
    first = source.write(2).load()
    (folder,) = (tmp_path / "cache/builds").iterdir()
    (folder / f"{threading.get_native_id()}.partial").symlink_to("/dev/full")
    with pytest.raises(RuntimeError, match=r"No space left on device.*set OPSMITH_CACHE"):
        source.write(3).load()
    assert not list(folder.glob("*.partial"))
    assert (source.factor(first), source.factor()) == (2, 3)
