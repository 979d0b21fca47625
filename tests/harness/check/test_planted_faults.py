"""Real kernels with common faults, which three contiguous cases and the default settings must find."""

from pathlib import Path

import pytest

import opsmith as ops
from opsmith._spec.discovery import run_file

FOLDER = Path(__file__).with_name("planted")
SOFTMAXES, NORMS = ("softmax", "log_softmax"), ("layer_norm", "rms_norm")
#: The operators that can have each fault, and the words of its diagnosis.
FAULTS = {
    "honest": (SOFTMAXES + NORMS, ""),
    "contiguous": (SOFTMAXES + NORMS, "is transposed"),
    "aligned": (SOFTMAXES + NORMS, "is unaligned"),
    "tail": (SOFTMAXES + NORMS, "when the size"),
    "half_sums": (SOFTMAXES + NORMS, "low-precision"),
    "one_pass": (NORMS[:1], "E[x²]"),
    "zero_start": (SOFTMAXES, "does a maximum start at 0"),
    "stand_in": (SOFTMAXES, "stand in for -inf"),
    "stale_shared": (SOFTMAXES + NORMS, "shared memory starts as zeros"),
    "no_barrier": (SOFTMAXES + NORMS, "no barrier"),
    "narrow_offsets": (SOFTMAXES + NORMS, "32-bit offset"),
    "broadcast": (("add",), "x has a batch of 1"),
}
IN_SHARED_MEMORY = ("stale_shared", "no_barrier")
NEED_THE_WHOLE_GPU = ("honest", "no_barrier", "narrow_offsets")


def planted(faults):
    return [
        pytest.param(kind, fault, marks=[pytest.mark.timing] * (fault in NEED_THE_WHOLE_GPU))
        for fault in faults
        for kind in FAULTS[fault][0]
    ]


def assert_diagnosed(result, fault):
    assert result.ok == (fault == "honest"), str(result)
    assert FAULTS[fault][1] in "".join(map(str, result.failures)), str(result)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "fault"), planted(FAULTS))
def test_in_cuda(kind, fault):
    assert_diagnosed(ops.check(getattr(ops.load(FOLDER / "rows.cu"), f"planted_{kind}"), kernel=fault), fault)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "fault"), planted(fault for fault in FAULTS if fault not in IN_SHARED_MEMORY)
)
def test_in_triton(kind, fault):
    spec = getattr(run_file(FOLDER / "rows.py"), f"planted_{kind}")
    assert_diagnosed(ops.check(run_file(FOLDER / "in_triton.py").launcher(kind, fault), like=spec), fault)
