import subprocess
import tempfile

import numpy as np
import pytest
from typer.testing import CliRunner

import opsmith
from opsmith._cli import app
from opsmith._harness.targets import resolve
from opsmith._jit import progress, toolchain
from opsmith._runtime.native import core

AWKWARD = "a b'c\"d$e,é#`f`;\\g%:"


@pytest.mark.parametrize("suffix", [".cpp", ".cu"])
def test_paths_and_macros_stay_text(source_at, tmp_path, monkeypatch, suffix):
    folder = tmp_path / AWKWARD
    monkeypatch.setenv("OPSMITH_CACHE", str(folder / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    source = source_at(folder / f"naïve 'op'{suffix}").write("kBase + sizeof(TEXT)", "#include <base.h>")
    header = folder / "more headers" / "base.h"
    header.parent.mkdir()
    header.write_text("constexpr float kBase = 100;\n")
    text = "a, 'b' $HOME `c`"
    options = {"include_paths": [header.parent], "defines": {"TEXT": f'"{text}"'}}
    assert source.factor(**options) == 100 + len(text) + 1

    header.write_text("constexpr float kBase = missing;\n")
    with pytest.raises(opsmith.BuildError) as failure:
        source.load(**options)
    assert str(header) in str(failure.value)


def test_nvcc_takes_flags_and_sees_headers_of_device_code(source_at, tmp_path):
    device_only = '#ifdef __CUDA_ARCH__\nstatic_assert(__CUDA_ARCH__ == 800);\n#include "device.h"\n#endif'
    source = source_at(tmp_path / "op.cu").write("FROM_FLAG", device_only)
    flags = ["-arch=sm_80", "-DFROM_FLAG=5"]
    (tmp_path / "device.h").write_text("")
    assert source.factor(nvcc_flags=flags) == 5
    (tmp_path / "device.h").write_text("#error was read again\n")
    with pytest.raises(opsmith.BuildError, match="was read again"):
        source.load(nvcc_flags=flags)


def test_defines(source):
    source.write("NUMBER + 10 * BARE + 100 * YES")
    assert source.factor(defines={"NUMBER": 2.5, "BARE": None, "YES": True}) == 112.5


def test_the_users_cutlass_replaces_ours(source, tmp_path):
    header = tmp_path / "mine/include/cutlass/cutlass.h"
    header.parent.mkdir(parents=True)
    header.write_text("constexpr float kMine = 7;\n")
    assert source.write("kMine", "#include <cutlass/cutlass.h>").factor(cutlass=tmp_path / "mine") == 7


def test_a_linked_object_is_an_input(source, tmp_path):
    source.write("outside()", "float outside();")
    with pytest.raises(opsmith.BuildError, match=r"(?s)while linking.*outside\(\)"):
        source.load()
    for value in (2, 3):
        command = ["c++", "-fPIC", "-c", "-xc++", "-", "-o", tmp_path / "outside.o"]
        subprocess.run(command, input=f"float outside() {{ return {value}; }}", text=True, check=True)
        assert source.factor(link_flags=[str(tmp_path / "outside.o")]) == value


def test_a_folder_is_its_files_and_its_kernels(source_at, tmp_path):
    source = source_at(tmp_path / "kernels/deep/scale.cpp").write("from_sibling()", "float from_sibling();")
    (tmp_path / "sibling.CC").write_text("float from_sibling() { return 4; }")
    (tmp_path / "build").mkdir()
    for ignored in ("build/probe.cpp", "._sibling.cc"):
        (tmp_path / ignored).write_text("not C++")
    module = opsmith.load(tmp_path)
    assert module.__all__ == [source.name]
    assert source.factor(getattr(module, source.name)) == 4


@pytest.mark.parametrize("suffix, place", [(".cpp", "{}:4:"), (".cu", "{}(4)")])
def test_errors_point_at_the_users_line(source_at, tmp_path, suffix, place):
    source = source_at(tmp_path / f"op{suffix}").write("misspelt")
    with pytest.raises(opsmith.BuildError, match="misspelt") as failure:
        source.load()
    assert place.format(source.path) in str(failure.value)
    assert "unit0" not in str(failure.value)


def test_warnings_and_progress_go_to_standard_error(source, compiler, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    source.write(2, "#warning take care").load()
    out, err = capsys.readouterr()
    assert out == ""
    assert "s, compiling scale.cpp" in err
    assert "take care" in err


def test_a_byte_order_mark_and_crlf_build_and_utf16_is_explained(source):
    text = source.write(2).path.read_text()
    source.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert source.factor() == 2
    for encoding in ("utf-16", "utf-16-be", "utf-32"):
        source.path.write_text(text, encoding=encoding)
        with pytest.raises(ValueError, match="save it as UTF-8"):
            source.load()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"defines": ["A=1"]}, TypeError, "defines .* must be a mapping"),
        ({"defines": {"A B": 1}}, ValueError, "not an identifier"),
        ({"defines": {"A": "1\n2"}}, ValueError, "one line"),
        ({"nvcc_flags": "-O3"}, TypeError, "nvcc_flags .* must be a list"),
        ({"include_paths": ["no/such/folder"]}, FileNotFoundError, "no/such/folder"),
        ({"cutlass": "no/such/folder"}, FileNotFoundError, "cutlass.h"),
    ],
)
def test_bad_options(source, options, error, message):
    with pytest.raises(error, match=message):
        source.write(2).load(**options)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="doesn't exist"):
        opsmith.load(tmp_path / "absent.cu")
    with pytest.raises(ValueError, match="has no source file"):
        opsmith.load(tmp_path)
    (tmp_path / "spec.py").touch()
    with pytest.raises(ValueError, match="give a folder, or a file ending in"):
        opsmith.load(tmp_path / "spec.py")
    (tmp_path / "empty.cpp").touch()
    with pytest.raises(ValueError, match="defines nothing to register"):
        opsmith.load(tmp_path)


def test_a_missing_compiler_is_named(source, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(FileNotFoundError, match="'no-such-compiler' was not found"):
        source.write(2).load()


@pytest.mark.parametrize(
    "capabilities, codes", [([], ["sm_90a"]), ([90, 90], ["sm_90a"]), ([90, 86, 61], ["sm_86", "sm_90a"])]
)
def test_the_gpus_that_are_present_are_targeted(monkeypatch, capabilities, codes):
    monkeypatch.setattr(core, "gpus", lambda: [{"capability": each} for each in capabilities])
    assert [flag.partition("code=sm")[2] for flag in toolchain.gpu_targets()] == [c[2:] for c in codes]


def test_targets(source, monkeypatch):
    module = opsmith.load(source.write(2).path)
    function = getattr(module, source.name)
    assert function(x=np.ones(1, np.float32), kernel="cpu")[0] == 2
    assert f"{source.name}(x, *, out=None, kernel=None)" in repr(function)
    monkeypatch.chdir(source.path.parent)
    for target in (module, function, source.name, source.path, "scale.cpp"):
        assert resolve(target) == [function._operator]
    with pytest.raises(ValueError, match="there is no operator 'absent'"):
        resolve("absent")
    with pytest.raises(FileNotFoundError):
        resolve("absent.cu")
    with pytest.raises(TypeError, match=r"did not come from opsmith\.load"):
        resolve(np)


def test_a_module_stands_for_its_own_kernels_alone(source, tmp_path):
    owner = opsmith.load(source.write(2).path)
    lines = source.path.read_text().replace('"cpu"', '"guest"').splitlines()
    (tmp_path / "guest.cpp").write_text("\n".join(line for line in lines if "const Operator" not in line))
    guest = opsmith.load(tmp_path / "guest.cpp")
    for target, names in ((owner, "cpu"), (guest, "guest"), (source.name, "cpu, guest")):
        assert opsmith.inspect(target).notes == (f"No device code of their own: {names}.",)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["tune", "--shape=1", "--device=cpu"], "1 tuned"),
        (["inspect"], "No device code of their own: cpu"),
        (["profile", "--device=cpu"], "only cuda or cuda:N can be profiled"),
    ],
)
def test_commands_take_every_kind_of_source(source_at, tmp_path, command, words):
    done = CliRunner().invoke(app, [*command, str(source_at(tmp_path / "scale.cc").write(2).path)])
    assert words in f"{done.output}{done.exception}"
