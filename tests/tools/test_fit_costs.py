"""scripts/fit_costs.py, on measurements made up from known factors."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts/fit_costs.py")))
SLOWNESS = {"cublaslt.half": 1.0, "ours.half": 0.5, "ours.float": 3.0}


def problems(seed, noise=0.02):
    chance = np.random.default_rng(seed)

    def candidate(model, size):
        terms = size * chance.lognormal(0, 0.4, 11)
        seconds = script.seconds_of(terms, SLOWNESS[model]) * chance.lognormal(0, noise)
        return {"model": model, "terms": terms.tolist(), "seconds": seconds}

    return [[candidate(model, size) for model in SLOWNESS] for size in chance.lognormal(-12, 1, 60)]


def test_a_fit_chooses_well_on_fresh_problems():
    choices = script.Choices(problems(1), factors := script.fit(problems(0)))
    assert (choices.chosen() / choices.best).max() < 1.1
    unfitted = script.Choices(problems(1), {})
    assert (unfitted.chosen() / unfitted.best).max() > 2
    ratio = script.seconds_of(np.ones(11), factors["ours.float"]) / script.seconds_of(
        np.ones(11), factors["ours.half"]
    )
    assert ratio == pytest.approx(6, rel=0.3)


def test_an_unmeasured_name_takes_its_stems_factors_and_rows_are_sorted_for_the_engine():
    factors = script.fit(problems(0))
    assert script.factors_of("ours.half.rare", factors) is factors["ours.half"]
    names = [line.split('"')[1] for line in script.as_source(factors).splitlines()[1:]]
    assert names == sorted(names)
