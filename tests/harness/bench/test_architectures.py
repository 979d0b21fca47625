"""The models that `benchmarks/models.py --draw` picks from."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

_spec = importlib.util.spec_from_file_location(
    "architectures", Path(__file__).parents[3] / "benchmarks" / "architectures.py"
)
sys.modules["architectures"] = architectures = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(architectures)


def test_a_seed_gives_the_same_models_and_none_twice():
    drawn = architectures.draw(40, 3, [])
    assert drawn[:12] == architectures.draw(12, 3, []) != architectures.draw(12, 4, [])
    assert len({each.architecture for each in drawn[:20]}) == 20


@pytest.mark.skipif(
    not os.environ.get("OPSMITH_ALL_MODELS"), reason="it takes minutes: set OPSMITH_ALL_MODELS=1"
)
@pytest.mark.parametrize("name", architectures.NAMES)
def test_it_builds_and_traces(name):
    model, x = architectures.draw(1, 0, [name])[0].build(small=True)
    torch.compiler.reset()
    with torch.no_grad():
        y = torch.compile(model.eval(), backend="eager", fullgraph=True)(x)
    assert len(y) == len(x) and 1e-4 < y.std() < 1e4
