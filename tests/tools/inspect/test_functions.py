"""`inspect`, `profile` and `report` of functions that aren't Opsmith's, and the compiler's options."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension
from typer.testing import CliRunner

import opsmith
from opsmith._cli import app, profile
from opsmith._cli.profiled_call import Call
from opsmith._harness.foreign import toolkit
from opsmith._runtime.machine import find_tool
from opsmith._runtime.native import core
from opsmith._tools.profile import Launch

LAUNCHERS = Path(__file__).parent / "kernels/launchers.py"
without_gpu = pytest.mark.skipif(bool(core.gpus()), reason="there is a GPU")
ANSWER = """
import torch

class Model(torch.nn.Linear):
    pass

class ModelNew(torch.nn.Linear):
    pass

get_inputs = lambda: [torch.randn(3, 8)]
get_init_inputs = lambda: [8, 5]
"""


@pytest.fixture(scope="module", autouse=True)
def triton_cache(tmp_path_factory):
    pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.fixture
def launchers(tmp_path):
    """A copy, since a file runs only once in a process, and its tensors stay where that run put them."""
    (path := tmp_path / "launchers.py").write_text(LAUNCHERS.read_text())
    return path


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def names(inspection):
    return [kernel.name for kernel in inspection.kernels]


def test_a_triton_launcher_is_read_each_time(launchers, device):
    for _ in range(2):
        done = run("inspect", f"{launchers}:total", "--device", device, "--json")
        (kernel,) = json.loads(done.stdout)["kernels"]
        (finding,) = kernel["findings"]
        assert (done.exit_code, kernel["name"], finding["kind"]) == (1, "total_kernel", "float64-in-loop")
        assert finding["source"] == {"file": str(launchers), "line": 14}


def test_another_architecture_and_other_arguments(launchers, device):
    found = opsmith.inspect(
        f"{launchers}:total", arch="sm_86", shapes="2048", dtypes=["float16", "float32"], device=device
    )
    assert names(found) == ["total_kernel(x=*fp16)", "total_kernel(x=*fp32)"]
    assert {kernel.arch for kernel in found.kernels} == {"sm_86"}


def test_every_configuration_that_compiles_is_read(launchers, device):
    found = opsmith.inspect(f"{launchers}:double", device=device)
    assert names(found) == ["double_kernel(BLOCK=64)", "double_kernel(BLOCK=128)"]


def test_compiling_leaves_no_trace(launchers):
    from opsmith._spec.discovery import run_file

    opsmith.inspect(f"{launchers}:double", device="cpu")
    module, x = run_file(launchers), torch.ones(1024)
    assert len(opsmith.inspect(module.double, examples=[(x,)], device="cpu").kernels) == 2
    assert not module.double_kernel.cache and not x.is_cuda and sys.getprofile() is None
    assert torch.cuda.current_device.__module__ == "torch.cuda"


@pytest.mark.gpu
def test_once_tuned_only_the_winner_is_read(launchers):
    opsmith.inspect(f"{launchers}:double")
    assert names(opsmith.inspect(f"{launchers}:double")) == ["double_kernel"]


@without_gpu
def test_it_says_what_needs_a_gpu(launchers):
    with pytest.raises(ValueError, match=r"(?s)launchers.py:41.*it needs one"):
        opsmith.inspect(f"{launchers}:needs_a_stream")
    found = opsmith.inspect(f"{launchers}:stops_halfway")
    assert names(found) == ["total_kernel"] and "needs a GPU" in found.notes[0]


def test_a_compile_error_is_not_blamed_on_the_gpu(launchers):
    with pytest.raises(ValueError, match="power of 2") as raised:
        opsmith.inspect(f"{launchers}:does_not_compile")
    assert "GPU" not in str(raised.value)


def test_a_function_without_kernels_gets_a_note_and_copies():
    x = torch.zeros(4)
    found = opsmith.inspect(lambda x: x.add_(1), examples=[(x,)])
    assert not found.kernels and "launched no kernel of its own" in found.notes[0]
    assert not x.any()


def test_only_the_extension_that_is_called_is_read(tool, tmp_path, monkeypatch):
    """It has Python's own interface, since PyTorch's headers take a minute to compile."""
    tool("nvcc", "--version")
    for name, value in (toolkit.environment() | {"TORCH_CUDA_ARCH_LIST": "9.0"}).items():
        monkeypatch.setenv(name, value)
    (source := tmp_path / "plain.cu").write_text("""
        #include <Python.h>
        __global__ void touch(int* p) { *p = 1; }
        PyMethodDef methods[] = {{"go", [](PyObject*, PyObject*) { Py_RETURN_NONE; }, METH_NOARGS}, {}};
        PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plain", nullptr, 0, methods};
        PyMODINIT_FUNC PyInit_plain() { return PyModuleDef_Init(&definition); }
    """)
    module = cpp_extension.load("plain", [str(source)], build_directory=str(tmp_path))
    assert names(opsmith.inspect(lambda: module.go())) == ["touch(int*)"]
    assert not opsmith.inspect(lambda: None).kernels


def test_an_extensions_source_is_built_and_needs_no_reference(tool, tmp_path):
    """The macro stands in for PyTorch's, whose headers take a minute to compile."""
    tool("nvcc", "--version")
    (source := tmp_path / "ext.cu").write_text("""
        #define TORCH_LIBRARY(name, m) void name()
        __global__ void NAME(int* p) { *p = 1; }
        TORCH_LIBRARY(mine, m) {}
    """)
    for target in (f"{source}:go", source):
        (kernel,) = opsmith.inspect(target, arch="sm_80", defines={"NAME": "touch"}).kernels
        assert (kernel.name, kernel.arch) == ("touch(int*)", "sm_80")


def test_a_solution_in_triton(tmp_path, device):
    tensor = {"shape": ["n"], "dtype": "float32"}
    definition = {"name": "total", "axes": {"n": {"type": "var"}}, "inputs": {"x": tensor}}
    definition |= {"outputs": {"y": tensor}, "reference": "def run(x): return x"}
    spec = {"language": "triton", "entry_point": "main.py::total", "destination_passing_style": False}
    sources = [{"path": "main.py", "content": LAUNCHERS.read_text()}]
    files = {
        "definition.json": definition,
        "solution.json": {"name": "mine", "definition": "total", "spec": spec, "sources": sources},
        "workload.jsonl": {"axes": {"n": 1024}, "inputs": {"x": {"type": "random"}}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert names(opsmith.inspect(tmp_path / "solution.json", device=device)) == ["total_kernel"]


def test_options_reach_nvcc_but_no_shell(tool, tmp_path):
    tool("nvcc", "--version")
    (headers := tmp_path / "my $HOME, `pwd`").mkdir()
    (headers / "name.h").write_text("#define NAME chosen\n")
    (source := tmp_path / "k.cu").write_text("""
        #include "name.h"
        static_assert(sizeof(TEXT) == 16 && HOST == 2 && DEVICE == 3);
        __global__ void NAME(int* p) { *p = 1; }
    """)
    flags = ['-DTEXT="a, $HOME `pwd`\'"', "-I", headers, "--cxx-flag=-DHOST=2", "--nvcc-flag=-DDEVICE=3"]
    done = run("inspect", source, *flags, "--nvcc-flag=-arch=sm_80", "--json")
    (kernel,) = json.loads(done.stdout)["kernels"]
    assert (kernel["name"], kernel["arch"]) == ("chosen(int*)", "sm_80")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["inspect", "matmul", "-DX"], "-DX is for a source to compile"),
        (["inspect", f"{LAUNCHERS}:total", "-DX"], "-DX is for"),
        (["inspect", sys.executable, "-DX"], "-DX is for"),
        (["inspect", "matmul", "--shape", "8x8x8"], "are for a function"),
        (["profile", LAUNCHERS, "-DX"], "-DX is for"),
        (["profile", LAUNCHERS, "--examples", "a.py:b"], "--examples is for a function"),
        (["explain", "matmul", "-DX"], "-DX is for"),
        (["tune", "matmul", "-DX"], "-DX is for"),
    ],
)
def test_options_that_do_not_apply(arguments, message):
    with pytest.raises(ValueError, match=message):
        run(*arguments)


def test_a_loaded_operator_is_read_through_a_function_and_by_its_folder(tool, tmp_path, monkeypatch):
    tool("nvcc", "--version")
    monkeypatch.chdir(tmp_path)
    assert run("new", "inspected_add", "--template", "cuda").exit_code == 0
    module = opsmith.load("inspected_add", defines={"add_relu": "renamed"})
    through = opsmith.inspect(lambda x: module.inspected_add(x, x), examples=[(torch.ones(4),)])
    assert names(through) == names(opsmith.inspect("inspected_add", defines={"add_relu": "renamed"}))
    assert names(through)[0].startswith("renamed(")


def test_a_function_needs_arguments():
    with pytest.raises(ValueError, match="needs arguments"):
        opsmith.inspect(lambda x: x)


@pytest.fixture
def profiled(monkeypatch):
    """Runs `profile` up to Nsight Compute, and returns the command that it would be given."""

    def command_of(*arguments):
        commands = []

        def record(command, **_):
            commands.append(command)
            return [Launch("k", "", "", "", {}, {})]

        with monkeypatch.context() as patch:
            patch.setattr(profile, "profile_command", record)
            patch.setattr(profile.core, "gpus", lambda: ["one"])
            run("profile", *arguments)
        return commands[0]

    return command_of


def on_cpu(command):
    return Call(**json.loads(command[-1]) | {"device": "cpu"}).prepare()()


def test_profile_tells_an_answer_from_a_script(profiled, tmp_path):
    (answer := tmp_path / "answer.py").write_text(ANSWER)
    (result,) = on_cpu(profiled(answer, "--dtype", "float16"))
    assert (result.shape, result.dtype) == ((3, 5), torch.float16)
    (script := tmp_path / "train.py").write_text("from answer import ModelNew\n")
    assert profiled(script) == [sys.executable, str(script)]


def test_profile_calls_a_function_as_check_would(profiled, tmp_path):
    (path := tmp_path / "f.py").write_text(
        "import torch\ndef product(p, q): return p @ q\ncalls = [(torch.ones(2, 3), torch.ones(3, 1))]"
    )
    assert on_cpu(profiled(f"{path}:product", "--like", "matmul", "--shape", "4x6x5")).shape == (4, 5)
    (result,) = on_cpu(profiled(f"{path}:product", "--examples", f"{path}:calls"))
    assert result.tolist() == [[3], [3]]


@pytest.mark.gpu
def test_nsight_compute_on_a_launcher(cli):
    assert find_tool("ncu"), "Nsight Compute is not installed"
    done = cli("profile", f"{LAUNCHERS}:double", "--json")
    assert done.returncode == 0, done.stderr
    assert [launch["name"] for launch in json.loads(done.stdout)["launches"]] == ["double_kernel"]


def test_report_on_a_function(cli, tmp_path, device):
    (path := tmp_path / "<blink>.py").write_text("""
import os, torch, triton, triton.language as tl
os.system("echo a compiler speaks")

@triton.jit
def negate_kernel(x, out, count):
    at = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    tl.store(out + at, -tl.load(x + at, at < count), at < count)

def negate(x):
    if not x.is_cuda:
        return -x
    x = x.contiguous()
    negate_kernel[(triton.cdiv(x.numel(), 128),)](x, out := torch.empty_like(x), x.numel())
    return out

reference = lambda x: -x
examples = [(torch.randn(256),)]
""")
    page = tmp_path / "report.html"
    done = cli("report", f"{path}:negate", "--device", device, "--no-compile", "--json", "--html", page)
    found = json.loads(done.stdout)
    assert done.returncode == 0 and found["accuracy"]["ok"] and found["speed"]["races"]
    assert [kernel["name"] for kernel in found["code"]["kernels"]] == ["negate_kernel"]
    html = page.read_text(encoding="utf-8")
    assert "negate_kernel" in html and "&lt;blink&gt;" in html and "<blink" not in html


def test_a_function_that_crashes_stays_out_of_the_reports_process(tmp_path):
    (path := tmp_path / "f.py").write_text(f"""
import os, torch
assert os.getpid() != {os.getpid()}
crash = lambda x: os.abort()
reference = lambda x: -x
examples = [(torch.randn(1),)]
""")
    done = run("report", f"{path}:crash", "--device", "cpu", "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["omitted"].keys()) == (1, {"speed", "code"})
    assert all("failed the check: crash" in why for why in found["omitted"].values())
