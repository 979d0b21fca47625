import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import opsmith
from opsmith._runtime.native import core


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


OPTIONAL = """
{probe}
#include "deep/factor.h"
#else
constexpr float kFactor = 2;
#endif"""
PROBES = {
    "quoted": ('#if __has_include("deep/factor.h")', {}),
    "angled": ("#if defined(__has_include) && \\\n __has_include (<deep/factor.h>)", {}),
    "macro": ('#define NAME "deep/factor.h"\n#if __has_include(NAME)', {}),
    "define": ("#if __has_include(NAME)", {"NAME": '"deep/factor.h"'}),
}


def write_factor(header, factor):
    header.parent.mkdir(parents=True, exist_ok=True)
    header.write_text(f"constexpr float kFactor = {factor};\n")


@pytest.mark.parametrize("name", PROBES)
def test_a_header_that_was_asked_about_is_noticed(source, tmp_path, name):
    probe, defines = PROBES[name]
    source.write("kFactor", OPTIONAL.format(probe=probe))
    options = {"defines": defines, "cxx_flags": ["-I", tmp_path / "later"]}
    assert source.factor(**options) == 2
    write_factor(header := tmp_path / "later/deep/factor.h", 3)
    assert source.factor(**options) == 3
    header.unlink()
    assert source.factor(**options) == 2


def test_a_forced_include_that_appears_in_the_working_folder_is_noticed(source, tmp_path, monkeypatch):
    source.write("kFactor")
    write_factor(tmp_path / "first/factor.h", 2)
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    options = {"include_paths": [tmp_path / "first"], "cxx_flags": ["-include", "factor.h"]}
    assert source.factor(**options) == 2
    write_factor(tmp_path / "work/factor.h", 3)
    assert source.factor(**options) == 3


def test_new_headers_anywhere_earlier_on_the_search_path_are_noticed(source, compiler, tmp_path, monkeypatch):
    source.write("kFactor", '#include "inner/outer.h"')
    (inner := source.path.with_name("inner")).mkdir()
    (inner / "outer.h").write_text('#include "factor.h"\n')
    monkeypatch.setenv("CPATH", str(tmp_path / "variable"))
    options = {"cxx_flags": [f"-I{tmp_path}/flag", f"-isystem{tmp_path}/system"]}
    for factor, folder in enumerate([tmp_path / "system", tmp_path / "variable", tmp_path / "flag", inner]):
        write_factor(folder / "factor.h", factor)
        assert source.factor(**options) == factor
    (inner / "unrelated.h").touch()
    assert (source.factor(**options), compiler.runs) == (3, 4)


def test_a_new_header_that_hides_the_systems_is_noticed(source, tmp_path):
    source.write("kFactor", "#include <utime.h>\n#ifdef _UTIME_H\nconstexpr float kFactor = 2;\n#endif")
    assert source.factor(include_paths=[tmp_path]) == 2
    write_factor(tmp_path / "utime.h", 3)
    assert source.factor(include_paths=[tmp_path]) == 3


def test_a_file_of_flags_is_an_input(source, tmp_path):
    source.write("FACTOR")
    for factor in (2, 3):
        (tmp_path / "flags").write_text(f"-DFACTOR={factor}")
        assert source.factor(cxx_flags=[f"@{tmp_path}/flags"]) == factor


def test_a_new_archive_that_hides_another_is_noticed(source, tmp_path):
    source.write("given()", "float given();")
    for factor, name in enumerate(("second", "first")):
        (folder := tmp_path / name).mkdir()
        (folder / "given.cpp").write_text(f"float given() {{ return {factor}; }}")
        subprocess.run(
            "c++ -fPIC -c given.cpp && ar rc libgiven.a given.o", shell=True, cwd=folder, check=True
        )
        flags = ["-L", tmp_path / "first", f"-L{tmp_path}/second", "-lgiven"]
        assert source.factor(link_flags=flags) == factor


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

    library.write_bytes(built.replace(b"opsmith_library_v2", b"opsmith_library_v7"))
    with pytest.raises(RuntimeError, match="built for version 7 of Opsmith's ABI, but this is version 2"):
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
