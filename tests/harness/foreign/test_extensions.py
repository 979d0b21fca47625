"""PyTorch extensions' sources as targets. The headers are the smallest that will do."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import opsmith as ops
from opsmith._harness.foreign.exports import exports_of
from opsmith._harness.foreign.extension import library_of
from opsmith._jit.options import BuildOptions
from opsmith._runtime.paths import cache_folder

SOURCE = """
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

void rms_norm(at::Tensor& out, const at::Tensor& input, const at::Tensor& weight, double epsilon) {
  out.copy_(input.mul(input.square().mean(-1, true).add(epsilon).rsqrt()).mul(weight));
}
void add_into(at::Tensor& total, const at::Tensor& more) { total.add_(more); }
void forgets(at::Tensor& out, const at::Tensor& x) { out.slice(0, 1).copy_(x.slice(0, 1).neg()); }
void product(at::Tensor A, at::Tensor B, at::Tensor C) { C.copy_(A.matmul(B)); }

TORCH_LIBRARY(foreign_test, m) {
  m.def("rms_norm(Tensor! out, Tensor input, Tensor weight, float epsilon) -> ()", &rms_norm);
  m.def("add_into(Tensor! total, Tensor more) -> ()", &add_into);
  m.def("forgets(Tensor! out, Tensor x) -> ()", &forgets);
}
PYBIND11_MODULE(a_fixed_name, m) {
  m.def("product", &product);
  m.def("doubled", [](const at::Tensor& x) { return x.mul(2); });
}
"""
REFERENCE = """
import torch

def reference(x, w, eps=1e-6):
    return torch.nn.functional.rms_norm(x, w.shape, w, eps)

examples = [(torch.randn(8, 64), torch.randn(64))]
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an extension")
    (folder / "norm.py").write_text(REFERENCE)
    (folder / "ops.cpp").write_text(SOURCE)
    return folder / "ops.cpp"


def check(target, **options):
    return ops.check(str(target), device="cpu", explore=False, **options)


def test_a_function_that_fills_out(source):
    like = f"{source.with_name('norm.py')}:reference"
    assert check(f"{source}:rms_norm", like=like).ok
    assert ops.bench(f"{source}:foreign_test::rms_norm", like=like, device="cpu", rounds=3).ok


def test_an_output_that_is_left_unwritten(source):
    result = check(f"{source}:forgets", like=lambda x: -x, cases=["4x9"])
    assert [failure.kind for failure in result.failures] == ["unwritten-output"]


def test_a_function_that_mutates(source):
    assert check(f"{source}:add_into", like=lambda x, y: x.add_(y), cases=["4x9,4x9"]).ok


def test_a_module_with_a_fixed_name(source):
    assert check(f"{source}:doubled", like=lambda x: x + x, examples=[torch.randn(5)]).ok
    assert check(f"{source}:product", like="matmul", cases=["8x16x4"], dtypes=["float32"]).ok


@pytest.mark.parametrize(
    ("name", "like", "message"),
    [
        ("", None, r"needs a reference: give --like .*ops\.py"),
        ("", "matmul", "several functions, so name one"),
        (":other", "matmul", "no function other, only product, doubled, add_into"),
    ],
)
def test_what_is_missing_is_named(source, name, like, message):
    with pytest.raises(ValueError, match=message):
        check(f"{source}{name}", like=like)


def test_operators_are_not_registered_twice(source, tmp_path):
    assert check(f"{source}:doubled", like=lambda x: x + x, cases=["4"]).ok
    with pytest.raises(ValueError, match=r"registers torch\.ops\.foreign_test, which this process has"):
        exports_of(tmp_path / "another.so", source, SOURCE)


def test_a_source_without_bindings(tmp_path):
    (file := tmp_path / "kernel.cu").write_text("// PYBIND11_MODULE(name, m) is elsewhere.\n")
    with pytest.raises(ValueError, match="no PyTorch extension"):
        check(f"{file}:run", like="matmul")


def test_a_build_follows_its_headers_and_flags(tmp_path):
    (tmp_path / "csrc").mkdir()
    (header := tmp_path / "csrc/word.h").write_text('#define WORD "first"\n')
    (older := tmp_path / "older.h").write_text('#define WORD "second"\n')
    (tmp_path / "csrc/main.cpp").write_text('#include "word.h"\nconst char* word = WORD TAIL;\n')
    (tmp_path / "main.cpp").write_text("int other;\n")
    build = BuildOptions({"TAIL": '", $x y"'})
    first = library_of(tmp_path, build)
    assert b"first, $x y" in first.read_bytes()
    assert library_of(tmp_path, build) == first
    older.replace(header)
    assert b"second, $x y" in library_of(tmp_path, build).read_bytes()
    with pytest.raises(ops.BuildError, match=r"failed to build:\n.*main\.cpp:2:\d+: error") as caught:
        library_of(tmp_path, BuildOptions())
    assert "ninja" not in str(caught.value) and "-isystem" not in str(caught.value)


def test_a_killed_build_holds_up_no_other(tmp_path):
    (file := tmp_path / "killed.cpp").write_text("#include <map>\nint value;\n")
    script = (
        "import sys; from opsmith._harness.foreign import BuildOptions, extension;"
        "print(extension.library_of(sys.argv[1], BuildOptions()))"
    )

    def start():
        return subprocess.Popen([sys.executable, "-c", script, file], stdout=subprocess.PIPE, process_group=0)

    with start() as victim:
        while not list(cache_folder().glob("extensions/killed_*/*/lock")):
            assert victim.poll() is None
            time.sleep(0.01)
        os.killpg(victim.pid, signal.SIGKILL)
    printed = {each.communicate(timeout=300)[0].decode().strip() for each in [start(), start()]}
    assert printed == {str(library_of(file, BuildOptions()))}


INLINE = """
import torch
from torch.utils.cpp_extension import load_inline

load_inline("shared_name", "", "__global__ void mark() {}", no_implicit_headers=True, is_python_module=False)

def reference(x):
    return x + x

def doubled(x):
    return 2 * x
"""


def test_load_inline_builds_into_the_cache_without_a_gpu(tmp_path):
    (file := tmp_path / "inline.py").write_text(INLINE)
    before = dict(os.environ)
    assert check(file, cases=["4x9"]).ok
    assert dict(os.environ) == before
    (library,) = cache_folder().glob("extensions/inline-*/shared_name/shared_name.so")
    (library.parent / "lock").touch()  # as a killed build leaves it
    file.write_text(f"{INLINE}\n")
    assert check(file, cases=["4x9"]).ok


def test_an_answer_with_only_cuda_kernels_is_not_run_on_the_cpu(tmp_path):
    (file := tmp_path / "answer.py").write_text(
        "from torch.nn import Identity as Model, Identity as ModelNew\n"
        "get_inputs = get_init_inputs = list\n"
        "source = '__global__ void copy() {}'\n"
    )
    with pytest.raises(ValueError, match="only CUDA kernels, so it needs a GPU"):
        check(file)
