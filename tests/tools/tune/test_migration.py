"""Release 0.1.0 stored and recorded a layer that saves its sums under a private operator's name."""

import json

import numpy as np
import pytest

import opsmith
from opsmith._runtime.native import core

X, WEIGHT = np.ones((4, 8), np.float32), np.ones((6, 8), np.float32)
RESULT = "float32[4,6]"
FORMER = {
    "linear": (
        f"_linear_training(x=float32[4,8], weight=float32[6,8], activation=gelu, precision=highest, "
        f"out={RESULT}, sums={RESULT}, device=cpu)",
        {"weight": WEIGHT, "activation": "gelu", "sums": True},
    ),
    "gated_linear": (
        f"_gated_linear_training(x=float32[4,8], gate_weight=float32[6,8], up_weight=float32[6,8], "
        f"activation=silu, out={RESULT}, sums={RESULT}, up_sums={RESULT}, device=cpu)",
        {"gate_weight": WEIGHT, "up_weight": WEIGHT, "sums": True, "up_sums": True},
    ),
}
RECORDING = """\
version = 1

[[groups.recorded]]
operator = "_linear_training"
tensors.x = { shape = [4,8], dtype = "float32" }
tensors.weight = { shape = [6,8], dtype = "float32" }
options.activation = "gelu"
options.precision = "highest"
"""


def sealed(**fields):
    value = 0xCBF29CE484222325
    for byte in json.dumps(fields, sort_keys=True, separators=(",", ":")).encode():
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return json.dumps(fields | {"checksum": f"{value:016x}"}).encode()


def why(operator):
    core.forget_plans()
    return opsmith.explain(operator, X, **FORMER[operator][1]).plan.why


@pytest.mark.parametrize("operator", FORMER)
def test_a_stored_winner_is_still_used(operator):
    assert why(operator) != "the stored winner"
    winner = {"kernel": "cpu", "config": "", "nanoseconds": 900}
    common = {"format": 1, "device": "cpu", "selector": "", "libraries": {}, "time": 1}
    line = sealed(problem=FORMER[operator][0], kernels={"cpu": "1"}, ranking=[winner], **common)
    assert core.merge_into_store(line, b"winners") == (1, 0, 0)
    with opsmith.tuning():
        assert why(operator) == "the stored winner"


def test_a_recording_is_still_tuned(tmp_path, run_python):
    (path := tmp_path / "recording.toml").write_text(RECORDING)
    run_python("import runpy; runpy.run_module('opsmith', run_name='__main__')", "tune", path)
    assert why("linear") == "the stored winner"
