"""Each kind of finding, on a kernel that shows it and on its mended twin."""

import os
from pathlib import Path

import pytest

import opsmith
from opsmith._runtime.native import core

PORTABLE = [
    ("local_memory", "dead_store", "dead-local-store"),
    ("local_memory", "local_array", "local-array"),
    ("local_memory", "spill", "register-spill"),
    ("hot_loops", "narrow_copy", "narrow-global-access"),
    ("hot_loops", "narrow_neighbours", "narrow-global-access"),
    ("hot_loops", "generic_load", "generic-load"),
    ("hot_loops", "float64", "float64-in-loop"),
    ("hot_loops", "float_division", "slow-division"),
    ("hot_loops", "integer_division", "slow-division"),
]
HOPPER = [
    ("matrix", "wgmma", "serialized-wgmma"),
    ("matrix", "setmaxnreg", "ignored-setmaxnreg"),
    ("matrix", "mma_sync", "slow-matrix-path"),
    ("matrix", "scalar_product", "slow-matrix-path"),
]
CASES = [(*case, "sm_90a") for case in PORTABLE + HOPPER] + [(*case, "sm_80") for case in PORTABLE]


def source_text(source):
    return Path(source.file).read_text().splitlines()[source.line - 1]


def test_every_kind_is_demonstrated():
    assert {kind for _, _, kind, _ in CASES} == set(core.finding_kinds())


@pytest.mark.parametrize(("stem", "name", "kind", "arch"), CASES)
def test_the_fault_is_found_on_its_line_and_the_twin_is_clean(cubin, stem, name, kind, arch):
    (finding,) = opsmith.inspect(cubin(stem, arch), kernel=f"faulty_{name}").findings
    assert (finding.kind, finding.certain) == (kind, True)
    assert finding.in_inner_loop == (kind != "ignored-setmaxnreg")
    assert any(source_text(site.source).endswith(f"// {kind}") for site in finding.instructions)
    assert finding.cause and finding.remedy
    assert opsmith.inspect(cubin(stem, arch), kernel=f"mended_{name}").findings == ()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
def test_sound_kernels_raise_no_alarm(cubin, arch):
    inspection = opsmith.inspect(cubin("sound", arch))
    assert len(inspection.kernels) == 6
    assert inspection.findings == ()


def test_dead_stores_are_found_in_a_frame_that_is_read(cubin):
    dead, array = opsmith.inspect(cubin("local_memory"), kernel="beside_live_array").findings
    assert (dead.kind, dead.certain, dead.loop_depth) == ("dead-local-store", True, 1)
    assert "history[i]" in source_text(dead.source)
    assert (array.kind, array.loop_depth) == ("local-array", 0)


@pytest.mark.parametrize("stem", ["local_memory", "hot_loops", "matrix", "sound"])
def test_both_disassemblers_lead_to_the_same_report(cubin, tool, stem):
    def essentials(target):
        return {
            kernel.name: (
                (kernel.registers, kernel.static_shared_bytes, kernel.stack_bytes, kernel.mix),
                [(loop.offset, loop.depth, loop.mix) for loop in kernel.loops],
                [each.summary for each in kernel.findings if each.kind != "ignored-setmaxnreg"],
            )
            for kernel in opsmith.inspect(target).kernels
        }

    assert essentials(tool("cuobjdump", "-sass", "-res-usage", cubin(stem))) == essentials(cubin(stem))


def test_resources(cubin):
    (shared,) = opsmith.inspect(cubin("local_memory"), kernel="mended_local_array").kernels
    assert (shared.static_shared_bytes, shared.stack_bytes) == (16 * 256 * 4, 0)
    (bounded,) = opsmith.inspect(cubin("matrix"), kernel="mended_setmaxnreg").kernels
    assert (bounded.registers, bounded.occupancy.threads_per_block) == (168, 384)
    assert (bounded.occupancy.fraction, bounded.occupancy.limited_by) == (12 / 64, ("registers",))


def test_the_published_sgemm_listing():
    if "OPSMITH_DATA" not in os.environ:
        pytest.skip("OPSMITH_DATA is not set")
    (kernel,) = opsmith.inspect(Path(os.environ["OPSMITH_DATA"]) / "sgemm-dead-stores.sass").kernels
    assert kernel.stack_bytes == 512
    assert (kernel.loops[-1].mix["FFMA"], kernel.loops[-1].mix["STL.128"]) == (64, 4)
    (finding,) = kernel.findings
    assert finding.summary.startswith("4 dead 16-byte stores")
    assert (finding.kind, finding.loop_depth, finding.in_inner_loop) == ("dead-local-store", 2, True)
    assert "run-time index" in finding.cause and "survive optimisation" in finding.cause
    assert "#pragma unroll" in finding.remedy and "range_constexpr" in finding.remedy
