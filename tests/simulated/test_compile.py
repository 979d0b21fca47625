"""Planner::compile, with the real NVRTC and a simulated GPU."""

import itertools
import os
import re
import resource
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import opsmith as ops
from opsmith._runtime import machine

HERE = Path(__file__).parent
# The kernel's mangled name shows which VALUE it was compiled with.
KERNEL = "\ntemplate <int N> __global__ void kernel(int* out) { *out = N; }"
WAIT = 'asm volatile("griddepcontrol.wait;" ::: "memory");'


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path)


class Compiler:
    """Compiles and launches sources, in a folder that has an empty cache."""

    def __init__(self, gpus, folder):
        self.gpus = gpus
        self.operator = ops.load(HERE / "programs/compiles.cpp").compiles
        self.serial = itertools.count()
        self.cache = Path(folder, "cache")
        os.environ["OPSMITH_CACHE"] = str(self.cache)
        os.chdir(folder)

    def launch(self, source="constexpr int VALUE = 1;" + KERNEL, name="kernel<VALUE>", options="", x=None):
        os.environ.update(TEST_SOURCE=source, TEST_NAME=name, TEST_OPTIONS=options)
        self.gpus.mark()
        self.operator(ops.Tensor.empty([1], "int32", "cuda") if x is None else x, next(self.serial))
        return self.gpus.events("launch")[-1]

    def value(self, preamble="constexpr int VALUE = 1;", options=""):
        return int(re.search(r"ILi(\d+)E", self.launch(preamble + KERNEL, options=options).name)[1])

    def loads(self):
        return self.gpus.events("load")

    def stored(self):
        """Compiling a kernel again would replace its file, and so change this."""
        return {file: file.stat().st_ctime_ns for file in self.cache.rglob("*.cubin")}


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def start_child(work):
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def succeeds(child):
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("model", "hidden", "check", "architecture", "is_ptx"),
    [
        ("sm_90", "0", "defined(__CUDA_ARCH_FEAT_SM90_ALL)", 90, False),
        ("sm_90", "1", "!defined(__CUDA_ARCH_FEAT_SM90_ALL)", 90, False),
        ("sm_86", "0", "__CUDA_ARCH__ == 860", 86, False),
        ("sm_120", "0", "__CUDA_ARCH__ == 1200", 120, False),
        ("sm_990", "0", "__CUDA_ARCH__ >= 1210", None, True),
    ],
)
def test_the_code_is_for_the_gpu(gpus, folder, model, hidden, check, architecture, is_ptx):
    os.environ["OPSMITH_HIDE_HOPPER"] = hidden
    compiler = Compiler(gpus, folder)
    assert compiler.value(f"#if {check} && __cplusplus >= 202002\nconstexpr int VALUE = 7;\n#endif") == 7
    (load,) = compiler.loads()
    assert load.ptx == is_ptx and architecture in (None, load.architecture)


def test_the_installed_headers_are_found(gpus, folder):
    headers = ["opsmith/device/pdl.cuh", "cuda_bf16.h", "cuda/std/type_traits", "cute/layout.hpp"]
    source = "".join(f"#include <{header}>\n" for header in headers)
    source += "constexpr int VALUE = cute::size(cute::Shape<cute::_3, cute::_4>{}) * sizeof(__nv_bfloat16);"
    compiler = Compiler(gpus, folder)
    assert compiler.value(source) == 24
    assert len(compiler.stored()) == 1


def test_a_stored_kernel_is_a_cubin_with_line_information(gpus, folder):
    compiler = Compiler(gpus, folder)
    compiler.value()
    command = [machine.find_tool("nvdisasm"), "--print-line-info", *compiler.stored()]
    assert 'kernel.cu", line 2' in subprocess.check_output(command, text=True, env={})


def test_a_process_loads_a_kernel_once_for_each_gpu(gpus, folder):
    compiler = Compiler(gpus, folder)
    compiler.launch()
    stored = compiler.stored()
    for gpu, loads in [(0, []), (1, [1]), (1, [])]:
        assert compiler.launch(x=ops.Tensor.empty([1], "int32", f"cuda:{gpu}")).gpu == gpu
        assert [load.gpu for load in compiler.loads()] == loads
    assert compiler.stored() == stored and len(stored) == 1


def test_processes_and_threads_share_the_disk_cache(gpus, folder):
    compiler = Compiler(gpus, folder)

    def on_threads():
        with ThreadPoolExecutor(3) as pool:
            os.environ.update(TEST_SOURCE=KERNEL, TEST_NAME="kernel<5>", TEST_OPTIONS="")
            x = ops.Tensor.empty([1], "int32", "cuda")
            list(pool.map(lambda serial: compiler.operator(x, serial), range(3)))
        assert ["ILi5E" in launch.name for launch in gpus.events("launch")] == [True] * 3

    assert all(map(succeeds, [start_child(on_threads) for _ in range(3)]))
    stored = compiler.stored()
    on_threads()
    assert compiler.stored() == stored and len(stored) == 1


def test_the_source_the_name_and_the_options_are_in_the_key(gpus, folder):
    compiler = Compiler(gpus, folder)
    assert [compiler.value(f"constexpr int VALUE = {n};") for n in (1, 2)] == [1, 2]
    assert [compiler.value("", f'-DA=1  "-DVALUE=A + {n}"') for n in (2, 3)] == [3, 4]
    assert [compiler.launch(KERNEL, f"kernel<{n}>").name for n in (5, 6)] == [
        f"_Z6kernelILi{n}EEvPi" for n in (5, 6)
    ]


@pytest.mark.parametrize(
    ("preamble", "options"),
    [
        ("#include <lib/outer.h>", '"-Imy headers"'),
        (' # include "lib/outer.h"', '--include-path "my headers"'),
        ('/* a comment */ #include "{folder}/my headers/lib/outer.h"', ""),
        ("", '"-include=my headers/lib/outer.h"'),
        ("#define HEADER <lib/outer.h>\n#include HEADER", '"-I=my headers"'),
    ],
)
def test_an_edited_header_is_compiled_again(gpus, folder, preamble, options):
    compiler = Compiler(gpus, folder)
    write("my headers/lib/outer.h", '#pragma once\n#include "../lib/inner.h"')
    for value in (1, 2, 1):
        write("my headers/lib/inner.h", f'#include "../lib/outer.h"\nconstexpr int VALUE = {value};')
        assert compiler.value(preamble.format(folder=folder), options) == value
    assert len(compiler.stored()) == (0 if "HEADER" in preamble else 2)


def test_a_header_that_appears_is_noticed(gpus, folder):
    compiler = Compiler(gpus, folder)
    write("second/value.h", "constexpr int A = 1;")
    source = "#include <value.h>\n#if __has_include(<extra.h>)\n#define A (A + 10)\n#endif\n#define VALUE A"
    assert compiler.value(source, "-Ifirst -Isecond") == 1
    write("first/value.h", "constexpr int A = 2;")
    assert compiler.value(source, "-Ifirst -Isecond") == 2
    write("second/extra.h", "")
    assert compiler.value(source, "-Ifirst -Isecond") == 12


@pytest.mark.parametrize("suffix", [".cubin", ".inputs"])
def test_a_damaged_entry_is_replaced(gpus, folder, suffix):
    compiler = Compiler(gpus, folder)
    assert succeeds(start_child(compiler.value))
    (file,) = compiler.cache.rglob(f"*{suffix}")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2])
    assert compiler.value() == 1
    assert file.read_bytes() == whole


@pytest.mark.parametrize("fault", ["not a folder", "no lock", "full"])
def test_a_cache_that_cannot_be_written_gets_a_warning(gpus, folder, fault):
    compiler = Compiler(gpus, folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if fault == "not a folder":
        compiler.cache.touch()
    elif fault == "no lock":  # Permissions wouldn't stop root.
        assert succeeds(start_child(compiler.value))
        for bucket in range(256):
            lock = compiler.cache / f"nvrtc/{bucket:02x}/lock"
            lock.unlink(missing_ok=True)
            lock.mkdir(parents=True)
        with warnings.catch_warnings(action="error"):
            assert compiler.value() == 1
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.warns(match="set OPSMITH_CACHE to a writable folder"):
            assert compiler.value("constexpr int VALUE = 2;") == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_capture_needs_a_warm_up_even_if_the_disk_has_the_kernel(gpus, folder):
    compiler = Compiler(gpus, folder)
    assert succeeds(start_child(compiler.launch))
    x, graph = torch.empty(1, device="cuda"), torch.cuda.CUDAGraph()
    compiler.launch(KERNEL, "kernel<2>", x=x)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="during graph capture: make the same call once before"):
            compiler.launch(x=x)
        assert not compiler.loads()
        assert compiler.launch(KERNEL, "kernel<2>", x=x).captured and not compiler.loads()
        with ThreadPoolExecutor(1) as pool:  # Another thread may load, and the capture stays valid.
            assert not pool.submit(compiler.launch).result().captured
        graph.capture_end()


def test_only_a_kernel_that_always_waits_is_launched_with_pdl(gpus, folder):
    bodies = {
        "first": (f"{WAIT} *out = 1;", True),
        "helper": ("opsmith::device::pdl_wait(); if (threadIdx.x) return; *out = 1;", True),
        "after_a_loop": (f"while (clock() % 7) {{}} {WAIT} *out = 1;", True),
        "never": ("*out = 1;", False),
        "sometimes": (f"if (blockIdx.x) {WAIT} *out = 1;", False),
        "after_a_return": (f"if (blockIdx.x) return; {WAIT} *out = 1;", False),
        "predicated": (
            'asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 1; @p griddepcontrol.wait; }");',
            False,
        ),
        "commented": ('asm volatile("// griddepcontrol.wait;");', False),
        "read_only_load": (f"{WAIT} *out = __ldg(out + 1);", False),
    }
    source = "#include <opsmith/device/pdl.cuh>\n"
    source += "".join(
        f"__global__ void {name}(int* out) {{ {body} }}\n" for name, (body, _) in bodies.items()
    )
    compiler = Compiler(gpus, folder)
    for gpu in ("cuda:0", "cuda:1"):  # The second GPU's kernels come from the disk.
        x = ops.Tensor.empty([1], "int32", gpu)
        found = {name: bool(compiler.launch(source, name, x=x).pdl) for name in bodies}
        assert found == {name: waits for name, (_, waits) in bodies.items()}


def test_errors_name_their_cause(gpus, folder):
    compiler = Compiler(gpus, folder)
    for arguments, message in [
        (("\nint x = nonsense;" + KERNEL, "kernel<1>"), r'kernel.cu\(2\): error: identifier "nonsense"'),
        ((KERNEL, "missing"), 'identifier "missing" is undefined'),
        (("__device__ int variable;", "&variable"), "must name a __global__ function"),
        ((KERNEL, "kernel<1>", "--nonsense"), "unrecognized option --nonsense"),
        ((KERNEL, "kernel<1>", "-dlto"), "must not ask for link-time code"),
        ((KERNEL, "kernel<1>", "", torch.empty(1)), "for a plan on the CPU"),
    ]:
        with pytest.raises(RuntimeError, match=message) as raised:
            compiler.launch(*arguments)
        assert not isinstance(raised.value, ops.Unsupported)
    with pytest.raises(ValueError, match="a kernel's name"):
        compiler.launch(KERNEL, "")
    assert not compiler.stored() and compiler.value() == 1


def test_without_nvrtc_the_kernel_declines(gpus, folder):
    os.environ["SIMULATED_NO_NVRTC"] = "1"
    with pytest.raises(ops.Unsupported, match=r"NVRTC .* was not found: pip install 'nvidia-cuda-nvrtc"):
        Compiler(gpus, folder).launch()


def test_the_example_compiles_once_for_each_size_and_dtype(gpus):
    small_matmul = ops.load(HERE.parents[1] / "examples/small_matmul").small_matmul
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        for batch, k, loads in [(100, 4, 1), (1000, 4, 0), (100, 0, 1)]:
            a, b = (
                torch.empty(shape, dtype=dtype, device="cuda") for shape in [(batch, 3, k), (batch, k, 2)]
            )
            gpus.mark()
            small_matmul(a, b)
            assert [launch.blocks for launch in gpus.events("launch")] == [-(-batch * 6 // 256)]
            assert len(gpus.events("load")) == loads
