"""Builds every template and example, and checks each one wherever its kernels can run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opsmith
from opsmith._cli.new import Template
from opsmith._harness.targets import resolve
from opsmith._runtime.native import core
from opsmith._spec.discovery import call_with, spec_of

EXAMPLES = Path(__file__).parents[2] / "examples"
OPERATORS = sorted(spec.parent.name for spec in EXAMPLES.glob("*/spec.py"))
NEED_HOPPER = ("cutlass", "fused_epilogue", "tma_gemm")
# On a GPU these are GPU tests; elsewhere they still build.
pytestmark = [pytest.mark.gpu] if core.gpus() else []


def command(*arguments, cwd):
    return subprocess.run(
        [sys.executable, "-m", "opsmith", *arguments], cwd=cwd, capture_output=True, text=True
    )


def expect_builds_and_passes(folder, needs_hopper):
    (operator,) = resolve(folder)
    source = str(folder.resolve())
    spec = spec_of(operator, source)
    if operator.source:  # the operator's rule for its outputs needs no kernel, so this much runs anywhere
        for case in spec.cases:
            arguments = case.arguments(spec.dtypes[0])
            ((_, shape, _, dtype),) = operator.candidates(**arguments)["outputs"]
            wanted = call_with(spec.reference, arguments)
            assert (shape, getattr(torch, dtype)) == (wanted.shape, wanted.dtype)

    devices = {kernel.device for kernel in operator.kernels() if kernel.source == source}
    assert devices
    if not any(gpu["hopper"] or not needs_hopper for gpu in core.gpus()):
        devices.discard("cuda")
    for device in devices:
        report = opsmith.check(folder, device=device, seed=0)
        assert report.ok, report


@pytest.mark.parametrize("template", Template)
def test_template(template, tmp_path):
    name = f"from_{template.name}"
    assert command("new", name, "--template", template, cwd=tmp_path).returncode == 0
    expect_builds_and_passes(tmp_path / name, template in NEED_HOPPER)
    assert opsmith.kernels(name) == [template.name]


@pytest.mark.parametrize("example", OPERATORS, indirect=True)
def test_example(example):
    expect_builds_and_passes(example, example.name in NEED_HOPPER)


@pytest.mark.parametrize("example", ["fused_epilogue"], indirect=True)
def test_the_epilogue_example_refuses_what_its_functor_would_misread(example):
    (operator,) = resolve(example)
    good = spec_of(operator).from_sizes(4, 16, 8).arguments(torch.bfloat16)
    function = getattr(opsmith.load(example), operator.name)
    for name, tensor in good.items():
        with pytest.raises(TypeError, match=f"{name} has dtype float64"):
            function(**good | {name: tensor.double()})
        with pytest.raises(ValueError, match=f"{name} has shape"):
            function(**good | {name: tensor[None]})
        with pytest.raises(ValueError, match="but must have shape"):
            function(**good | {name: tensor[..., 1:]})


def test_program_without_python(tmp_path):
    cmake = shutil.which(
        "cmake", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    )
    prefix = command("doctor", "--prefix", cwd=tmp_path).stdout.strip()
    configure = ["-S", EXAMPLES / "program", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}"]
    for arguments in (configure, ["--build", tmp_path]):
        subprocess.run([cmake, *arguments], check=True)
    assert "\n0 of 3840 elements are wrong" in subprocess.check_output([tmp_path / "program"], text=True)


def test_a_launcher_is_wrapped_in_under_20_lines():
    assert len((EXAMPLES / "launcher/wrapper.cpp").read_text().splitlines()) < 20


def test_new_then_check_on_the_command_line(tmp_path):
    assert command("new", "my ops/first", cwd=tmp_path).returncode == 0
    checked = command("check", "my ops/first", cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize(
    "name, message",
    [
        ("my-op", "can't name"),
        ("lambda", "can't name"),
        ("matmul", "Opsmith's own"),
        ("taken", "already exists"),
    ],
)
def test_new_refuses_a_bad_name_and_writes_nothing(tmp_path, name, message):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/spec.py").write_text("mine")
    refused = command("new", name, cwd=tmp_path)
    assert (refused.returncode, message in refused.stderr) == (2, True)
    assert [file.read_text() for file in tmp_path.glob("*/*")] == ["mine"]
    assert len(list(tmp_path.iterdir())) == 1
