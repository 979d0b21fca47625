"""Guards the machine code of every built-in kernel, on each architecture that it is built for."""

from pathlib import Path

import pytest

import opsmith
from opsmith._runtime.native import core

LOCAL_MEMORY = {"dead-local-store", "local-array", "register-spill"}
NEVER = {"serialized-wgmma", "ignored-setmaxnreg"}
# One of each file's kernels stands for it, since several operators may share a file.
BUILT_IN = {
    f"{Path(kernel.file).parts[-3]}/{Path(kernel.file).name}": (operator.name, kernel.name)
    for operator in core.operators()
    for kernel in operator.kernels()
    if not kernel.source and kernel.file.endswith(".cu")
}


@pytest.mark.parametrize(("operator", "kernel"), BUILT_IN.values(), ids=BUILT_IN)
def test_machine_code(operator, kernel):
    functions = opsmith.inspect(operator, kernel=kernel, arch="all").kernels
    functions = [function for function in functions if kernel in function.registered_as]
    assert functions
    assert not [each.name for each in functions if "fill_kernel" in each.name]  # racecheck would skip it
    faults = [
        f"{function.name} ({function.arch}), {finding.source}: {finding.summary}"
        for function in functions
        for finding in function.findings
        if finding.kind in NEVER or (finding.kind in LOCAL_MEMORY and finding.in_inner_loop)
    ]
    assert not faults, "\n".join(faults)

    if "hopper" in kernel:
        # Beside its products a file may hold helpers, which pad or reduce.
        products = [
            function for function in functions if any(opcode.endswith("MMA") for opcode in function.mix)
        ]
        assert products
        for function in products:
            assert any(opcode.endswith("GMMA") for opcode in function.mix), f"no WGMMA in {function.name}"
            copies = {"LDGSTS.128"} if "columns" in kernel else {"UTMALDG", "UBLKCP"}  # TMA can't gather
            assert copies & function.mix.keys(), f"no TMA in {function.name}"


def test_a_kernel_without_device_code_is_said_to_have_none():
    inspection = opsmith.inspect(opsmith.matmul, kernel="cpu")
    assert (inspection.kernels, inspection.ok) == ((), True)
    assert inspection.notes == ("No device code of their own: cpu.",)
