"""Everything that `opsmith.inspect` can be pointed at."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import opsmith
from opsmith._tools.inspect import binaries

KERNELS = Path(__file__).parent / "kernels"
LISTING = "scale\nMOV R1, c[0x0][0x28]\nIADD3 R1, R1, -0x10, RZ\nSTL [R1], R4 // größe\nEXIT\n"


def kinds(inspection):
    return [finding.kind for finding in inspection.findings]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_listing_however_it_was_saved(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.setattr(binaries, "find_tool", lambda name: None)
    path = tmp_path / "pasted.txt"
    path.write_bytes(LISTING.replace("\n", line_end).encode(encoding))
    (kernel,) = opsmith.inspect(path).kernels
    assert (kernel.name, kernel.stack_bytes) == ("scale", 16)
    assert kernel.findings[0].instructions[0].listing_line == 4


def test_a_source_file_quotes_the_assembler(tool, tmp_path):
    tool("nvcc", "--version")
    source = tmp_path / "my $HOME, `pwd`" / "-it's.cu"
    source.parent.mkdir()
    shutil.copy(KERNELS / "matrix.cu", source)
    (finding,) = opsmith.inspect(source, kernel="faulty_wgmma", arch="sm_90a").findings
    assert "ptxas says" in finding.cause and "accumulator registers" in finding.cause
    assert finding.source.file == str(source)


def test_a_compile_error_names_its_line(tool, tmp_path):
    tool("nvcc", "--version")
    (tmp_path / "broken.cu").write_text("\n__global__ void k() { missing(); }")
    with pytest.raises(ValueError, match=r"broken\.cu\(2\).*missing"):
        opsmith.inspect(tmp_path / "broken.cu")


def test_a_library_with_two_files_of_one_name(tool, tmp_path):
    objects = []
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        source = tmp_path / name / "kernel.cu"
        source.write_text(
            f"template <int N> __global__ void {name}(int* p) {{ *p = N; }}\n"
            f"template __global__ void {name}<3>(int*);"
        )
        objects.append(source.with_suffix(".o"))
        tool(
            "nvcc",
            "-c",
            "-lineinfo",
            "-Xcompiler=-fPIC",
            "-gencode=arch=compute_80,code=[sm_80,sm_90]",
            source,
            "-o",
            objects[-1],
        )
    tool("c++", "-shared", *objects, "-o", library := tmp_path / "libkernels.so")

    def found(**options):
        return [(kernel.name, kernel.arch) for kernel in opsmith.inspect(library, **options).kernels]

    assert found(arch="sm_80") == [("void first<3>(int*)", "sm_80"), ("void second<3>(int*)", "sm_80")]
    assert found(arch="all", kernel="second") == [
        ("void second<3>(int*)", "sm_80"),
        ("void second<3>(int*)", "sm_90"),
    ]
    assert len(found()) == 2
    with pytest.raises(ValueError, match=r"no machine code for a GPU \(sm_75\)"):
        found(arch="sm_75")


def test_a_users_operator(cli, tool, tmp_path):
    tool("nvcc", "--version")
    shutil.copy(KERNELS / "local_memory.cu", tmp_path)
    (tmp_path / "kernel.cpp").write_text("""
        #include "opsmith/kernel.h"
        using namespace opsmith;
        struct Declines : Plan {
          static void offer(const Problem&, Offers&) {}
          void run(const Context&, const Call&) const override {}
        };
        const KernelOf<Declines> kernel({.name = "mine", .operators = "matmul"});
    """)
    # In a process of its own, so that the kernel doesn't stay registered for other tests.
    done = cli("inspect", tmp_path, "--json")
    assert done.returncode == 1, done.stderr
    functions = json.loads(done.stdout)["kernels"]
    (faulty,) = (function for function in functions if function["name"] == "faulty_local_array")
    assert faulty["registered_as"] == ["mine"]
    assert faulty["findings"][0]["source"]["file"] == str(tmp_path / "local_memory.cu")


def test_a_compiled_triton_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def total(x, out, count):
        sums = tl.zeros((512,), tl.float32)
        for start in range(0, count, 512):
            sums += (tl.load(x + start + tl.arange(0, 512)).to(tl.float64) * 0.1).to(tl.float32)
        tl.store(out, tl.sum(sums))

    source = triton.compiler.ASTSource(total, {"x": "*fp32", "out": "*fp32", "count": "i32"})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 4})
    (kernel,) = opsmith.inspect(compiled).kernels
    assert (kernel.name, kernel.occupancy.threads_per_block) == ("total", 128)
    assert kernel.dynamic_shared_bytes == compiled.metadata.shared
    (finding,) = kernel.findings
    assert (finding.kind, finding.source.file) == ("float64-in-loop", __file__)


@pytest.mark.parametrize("kept", [True, False])
def test_what_cute_compile_returns(cubin, kept):
    """A stand-in with the attributes of nvidia-cutlass-dsl 4.9's compiled function."""
    binary = cubin("local_memory").read_bytes()
    literal = "".join("\\\\" if b == 92 else chr(b) if 35 <= b < 127 else f"\\{b:02X}" for b in binary)
    module = (
        "" if kept else f'llvm.mlir.global internal constant @kernels_binary("{literal}") {{addr_space = 0}}'
    )
    compiled = SimpleNamespace(function_name="go", ir_module=module, __cubin__=binary if kept else None)
    assert kinds(opsmith.inspect(compiled, kernel="faulty_dead_store")) == ["dead-local-store"]


def test_listings_are_cached_and_a_damaged_entry_is_replaced(cubin, tmp_path, monkeypatch):
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path))
    expected = opsmith.inspect(cubin("matrix"))
    (entry,) = tmp_path.rglob("*.z")
    entry.write_bytes(entry.read_bytes()[:100])
    assert opsmith.inspect(cubin("matrix")) == expected
    monkeypatch.setattr(binaries, "run_tool", None)
    assert opsmith.inspect(cubin("matrix")) == expected


def test_a_missing_tool_is_named(cubin, monkeypatch):
    path = cubin("matrix")
    monkeypatch.setattr(binaries, "find_tool", lambda name: None)
    with pytest.raises(FileNotFoundError, match="pip install nvidia-cuda-nvdisasm"):
        opsmith.inspect(path)


@pytest.mark.parametrize(
    ("target", "options", "error", "message"),
    [
        ("MOV R0, R1\nwhy so slow?\n", {}, ValueError, "line 2 is not SASS"),
        ("matmull", {}, ValueError, "not a file, a kernel or an operator.*matmul"),
        ("matmul", {"kernel": "nothing"}, ValueError, "kernel is 'nothing'.*cpu"),
        (LISTING, {"kernel": "nothing"}, ValueError, "no function whose name contains 'nothing'"),
        (LISTING, {"arch": "hopper"}, ValueError, "arch is 'hopper'"),
        (LISTING, {"threads": 2048}, ValueError, "threads is 2048"),
        (LISTING, {"dynamic_shared": "48K"}, TypeError, "dynamic_shared is '48K'"),
        (KERNELS.parents[3] / "README.md", {}, ValueError, "is not SASS"),
        (shutil.which("sh"), {}, ValueError, "no machine code for a GPU"),
        (3.5, {}, TypeError, "target is a float"),
    ],
)
def test_wrong_use(target, options, error, message):
    with pytest.raises(error, match=message):
        opsmith.inspect(target, **options)
