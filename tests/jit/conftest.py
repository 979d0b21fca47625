import itertools
import subprocess
import sys

import numpy as np
import pytest

import opsmith

# The constant is an inline function's static: GCC would make it one symbol for every version in the process.
SCALE = """\
#include <opsmith/kernel.h>
{preamble}
using namespace opsmith;
inline float& factor() {{ static float value = {factor}; return value; }}
const Operator op("{name}", {{input("x")}}, [](const Problem& p) {{ return Result{{{{p["x"]}}}}; }});
struct Scale : Plan {{
  void run(const Context&, const Call& call) const override {{
    call["out"].as<float>()[0] = factor() * call["x"].as<float>()[0];
  }}
}};
const KernelOf<Scale> kernel({{.name = "cpu", .operators = "{name}", .device = DeviceKind::cpu}});
"""
serial = itertools.count()


class Source:
    """A file whose operator multiplies one number by a constant."""

    def __init__(self, path):
        self.path = path
        self.name = f"scale{next(serial)}"

    def write(self, factor, preamble=""):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(SCALE.format(name=self.name, factor=factor, preamble=preamble))
        return self

    def load(self, **options):
        return getattr(opsmith.load(self.path, **options), self.name)

    def factor(self, function=None, **options):
        return (function or self.load(**options))(np.ones(1, np.float32))[0]

    def load_in_new_process(self, **popen_options):
        script = (
            "import sys, numpy, opsmith; "
            "print(getattr(opsmith.load(sys.argv[1]), sys.argv[2])(numpy.ones(1, 'f'))[0])"
        )
        command = [sys.executable, "-c", script, self.path, self.name]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options)


@pytest.fixture
def source_at():
    return Source


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path / "op" / "scale.cpp")


class Compiler:
    """Stands in front of the C++ compiler, to count its compilations and to act after each."""

    def __init__(self, folder):
        self.path = folder / "counting-c++"
        self.log = folder / "compilations"
        self.hook = folder / "after-compiling"
        self.log.touch()
        self.hook.touch()
        self.path.write_text(
            '#!/bin/sh\nc++ "$@" || exit\n'
            f'case " $* " in *" -c "*) echo >> "{self.log}"; . "{self.hook}";; esac\n'
        )
        self.path.chmod(0o755)

    @property
    def runs(self):
        return len(self.log.read_text())

    def after_compiling(self, script):
        self.hook.write_text(script)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    counting = Compiler(tmp_path)
    monkeypatch.setenv("CXX", str(counting.path))
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    return counting
