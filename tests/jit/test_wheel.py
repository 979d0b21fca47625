"""`opsmith build`: the wheel installs, and runs its winners with no compiler, sources or cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import opsmith
from opsmith._cli import app
from opsmith._jit.wheel import build_wheel

# Untuned, the slow configuration runs.
SOURCE = """\
#include <opsmith/kernel.h>
#include <unistd.h>
using namespace opsmith;
const Operator op("shipped", {input("x")}, [](const Problem& p) { return Result{{p["x"]}}; });
struct Twice : Plan {
  static void offer(const Problem&, Offers& offers) {
    for (int nap : {5000, 0}) offers.add({{"nap", nap}});
  }
  Twice(const Problem&, Planner& planner) : nap(planner.config()["nap"]) {}
  void run(const Context&, const Call& call) const override {
    if (nap) usleep(nap);
    for (int i = 0; i < call["x"].numel(); ++i) call["out"].as<float>()[i] = 2 * call["x"].as<float>()[i];
  }
  int nap;
};
const KernelOf<Twice> kernel({.name = "cpu", .operators = "shipped", .device = DeviceKind::cpu});
"""
USE = """\
import numpy as np, opsmith, My_Ops
for n in (3, 4, 40):
    x = np.ones(n, np.float32)
    print(My_Ops.shipped(x).sum(), opsmith.explain(My_Ops.shipped, x).plan.config)
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which the wheel is installed. The first problem was tuned, and the second is near it."""
    root = tmp_path_factory.mktemp("wheel é")
    source = root / "My_Ops.cpp"
    source.write_text(SOURCE)
    with opsmith.tuning():
        opsmith.load(source).shipped(np.ones(3, np.float32))
        opsmith.matmul(np.ones((3, 3), np.float32), np.ones((3, 3), np.float32))
    done = CliRunner().invoke(
        app, ["build", str(source), "--out", str(root), "--version", "1.2rc1", "--json"]
    )
    wheel = json.loads(done.output)
    assert (wheel["operators"], wheel["winners"]) == (["shipped"], 1)
    assert Path(wheel["path"]).name.startswith("my_ops-1.2rc1-py3-none-linux")
    source.unlink()
    install = ["install", "--quiet", "--no-index", "--no-deps", "--target", root / "site", wheel["path"]]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return root / "site"


def run_in(site, program):
    bare = os.environ | {"PATH": "", "CXX": "none", "OPSMITH_CACHE": os.devnull}
    return subprocess.run([sys.executable, "-c", program], cwd=site, env=bare, capture_output=True, text=True)


def test_it_runs_its_winners(site):
    done = run_in(site, USE)
    assert (done.stdout, done.stderr) == ("6.0 nap=0\n8.0 nap=0\n80.0 nap=5000\n", "")


def test_another_release_is_refused(site):
    done = run_in(site, "import opsmith; opsmith.__version__ = '9.0'; import My_Ops")
    assert f"built for Opsmith {opsmith.__version__}, but this is 9.0" in done.stderr
    assert f"Requires-Dist: opsmith=={opsmith.__version__}" in next(site.glob("*/METADATA")).read_text()


@pytest.mark.parametrize(
    ("name", "version", "words"),
    [
        (None, "1", "'my-op' can't name a package"),
        ("a/../b", "1", "can't name a package"),
        ("class", "1", "can't name a package"),
        ("json", "1", "would clash"),
        ("Opsmith", "1", "would clash"),
        ("fine", "1\nRequires-Dist: other", "version is"),
        ("fine", "v1", "version is"),
    ],
)
def test_bad_names_are_refused_before_building(tmp_path, name, version, words):
    with pytest.raises(ValueError, match=words):
        build_wheel(tmp_path / "my-op", tmp_path / "dist", name, version)
    assert not list(tmp_path.iterdir())
