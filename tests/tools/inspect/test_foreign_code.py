"""What other people's kernels are full of: doubles, calls, libraries and template instantiations."""

import re
from pathlib import Path

import pytest

import opsmith

ARCHS = ["sm_80", "sm_90a"]


def of_kind(kernel, kind):
    return [finding for finding in kernel.findings if finding.kind == kind]


def marked(finding, mark):
    sources = {site.source for site in finding.instructions if site.source}
    return any(Path(at.file).read_text().splitlines()[at.line - 1].endswith(f"// {mark}") for at in sources)


@pytest.mark.parametrize("arch", ARCHS)
def test_a_double_kernel_has_no_finding(cubin, arch):
    inspection = opsmith.inspect(cubin("precision", arch), kernel="double_")
    assert (len(inspection.kernels), inspection.findings) == (6, ())


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", ["comparison", "under_a_predicate", "sine", "beside_a_double"])
def test_a_stray_double_is_found(cubin, name, arch):
    (kernel,) = opsmith.inspect(cubin("precision", arch), kernel=f"stray_{name}").kernels
    (finding,) = of_kind(kernel, "float64-in-loop")
    assert marked(finding, "stray")


def test_callee_saved_registers_are_no_spill(cubin, tool):
    for target in (cubin("calls"), tool("cuobjdump", "-sass", cubin("calls"))):
        (kernel,) = opsmith.inspect(target, kernel="saves_in_recursion").kernels
        assert kernel.mix["STL.32"] > 0
        assert kernel.findings == ()


@pytest.mark.parametrize("name", ["in_a_call", "through_a_pointer"])
def test_a_spill_in_a_called_function_is_found(cubin, tool, name):
    (kernel,) = opsmith.inspect(cubin("calls"), kernel=f"spills_{name}").kernels
    (spill,) = of_kind(kernel, "register-spill")
    assert (spill.certain, spill.in_inner_loop, marked(spill, "spill")) == (True, True, True)
    (plain,) = opsmith.inspect(tool("cuobjdump", "-sass", cubin("calls")), kernel=f"spills_{name}").kernels
    assert [each.summary for each in of_kind(plain, "register-spill")] == [spill.summary]


def test_the_line_is_the_innermost_of_the_users(tool, tmp_path):
    (library := tmp_path / "torch/include/c10").mkdir(parents=True)
    (library / "divide.h").write_text(
        "#pragma once\n#include <cuda/std/functional>\n"
        "__device__ inline float divide(float a, float b) { return cuda::std::divides<float>()(a, b); }\n"
    )
    (own := tmp_path / "nvidia/targets").mkdir(parents=True)
    (own / "ratio.cuh").write_text(
        "#include <c10/divide.h>\n__device__ inline float ratio(float4 v) { return divide(v.x, v.y); }\n"
    )
    (own / "k.cu").write_text(
        '#include "ratio.cuh"\n\n\n'  # ptxas merges frames that have the same line number
        "__global__ void k(float4* x, int n) { for (int i = 0; i < n; ++i) x[i].z = ratio(x[i]); }\n"
    )
    flags = ["-cubin", "-lineinfo", "-arch=sm_90a", f"-I{library.parent}"]
    tool("nvcc", *flags, own / "k.cu", "-o", tmp_path / "k.cubin")
    (finding,) = of_kind(opsmith.inspect(tmp_path / "k.cubin"), "slow-division")
    assert {str(site.source) for site in finding.instructions} == {f"{own / 'ratio.cuh'}:2"}


def function(name, body, line=None):
    """A listing of a function that has `body` in a loop."""
    source = f'//## File "/src/k.cu", line {line}\n' if line else ""
    frame = "MOV R1, c[0x0][0x28]\nIADD3 R1, R1, -0x10, RZ\n"
    return f"Function : {name}\n{source}{frame}.top:\n{body}\n@P0 BRA `(.top)\nEXIT\n"


DIVISION = "FCHK P1, R4, R5"
PADDING = "\nFADD R4, R4, R5" * 30


def summary(listing):
    return [
        (group.findings[0].kind, [kernel.name for kernel in group.kernels])
        for group in opsmith.inspect(listing).groups
    ]


def test_a_line_in_the_users_header_has_its_real_path(tmp_path):
    (folder := tmp_path / "a $b `c`").mkdir()
    (header := folder / "scale.cuh").write_text("__device__ float scale(float x) { return x * 0.1; }\n")
    (source := folder / "main.cu").write_text(
        '#include "scale.cuh"\n\n'
        "__global__ void all(float* x, int n) { for (int i = 0; i < n; ++i) x[i] = scale(x[i]); }\n"
    )
    (finding,) = (each for each in opsmith.inspect(source).findings if each.kind == "float64-in-loop")
    assert Path(finding.source.file) == header


def test_instantiations_are_grouped_with_the_worst_first():
    listing = (
        function("void ns::scale<float>(float*)", DIVISION + PADDING, line=3)
        + function("void ns::scale<half>(half*)", DIVISION, line=5)
        + function("void ns::scale<int>(int*)", "I2F.RP R4, R5" + PADDING, line=5)
    )
    assert summary(listing) == [
        ("slow-division", ["void ns::scale<half>(half*)", "void ns::scale<float>(float*)"]),
        ("slow-division", ["void ns::scale<int>(int*)"]),  # an integer division has another remedy
    ]
    text = " ".join(str(opsmith.inspect(listing)).split())
    assert text.startswith("3 kernels, 2 findings (3 with repeats) slow-division (2 times): 1 IEEE")
    assert "in ns::scale (2 times) worst void ns::scale<half>(half*)" in text
    assert "source /src/k.cu:5 /src/k.cu:3" in text


def test_kernels_are_grouped_only_by_a_shared_line():
    listing = "".join(function(name, DIVISION, line) for name, line in zip("abcd", [3, 3, 4, 0], strict=True))
    assert [names for _, names in summary(listing)] == [["a", "b"], ["c"], ["d"]]
    assert str(opsmith.inspect(listing)).count("__fdividef") == 1


def test_the_most_costly_finding_comes_first():
    outside = function("outside", PADDING).replace("EXIT", "STL [R1], R4\n" * 8 + "EXIT")
    listing = outside + function("slight", "LD.E R4, [R2.64]" + PADDING) + function("heavy", DIVISION)
    assert [names for _, names in summary(listing)] == [["heavy"], ["slight"], ["outside"]]


def test_print_and_repr_give_the_commands_report(cli):
    listing = function("scale", DIVISION, line=3)
    inspection = opsmith.inspect(listing)
    printed = cli("inspect", "-", stdin=listing).stdout
    assert str(inspection) == repr(inspection) == printed.rstrip()
    assert str(inspection.findings[0]).startswith("slow-division at /src/k.cu:3: 1 IEEE fp32 division")


def test_many_functions_get_a_row_for_each_template():
    listing = "".join(function(f"void tile<{size}>(float*)", DIVISION + PADDING * size) for size in range(13))
    text = str(opsmith.inspect(listing + function("copy", PADDING), arch="sm_90"))
    assert re.search(r"\ntile +sm_90 +13 +5–365 .* slow-division\ncopy +sm_90 +1 +34 .* none\n", text)
    assert len(text.splitlines()) < 20
