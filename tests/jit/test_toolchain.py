"""Which nvcc is taken, and that the one in NVIDIA's Python packages builds an operator."""

from pathlib import Path

import pytest

from opsmith._jit import toolchain
from opsmith._runtime import machine
from opsmith._runtime.native import nvidia_folders


@pytest.fixture
def machine_with(tmp_path, monkeypatch):
    """Makes a machine that has only the given releases of nvcc, by place."""

    def make(**releases):
        for place, release in releases.items():
            nvcc = tmp_path / place / "bin/nvcc"
            nvcc.parent.mkdir(parents=True)
            nvcc.write_text(f"#!/bin/sh\necho 'release {release}, V{release}.1'\n" if release else "broken")
            nvcc.chmod(0o755)

    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setattr(machine, "_USUAL_TOOLKIT", tmp_path / "usual")
    monkeypatch.setattr(machine, "nvidia_folders", lambda part: [tmp_path / "packages" / part])
    return make


@pytest.mark.parametrize(
    ("releases", "taken"),
    [
        ({"home": "13.0", "path": "13.1", "packages": "13.2"}, "home"),
        ({"path": "13.0", "usual": "13.1", "packages": "13.2"}, "path"),
        ({"usual": "13.0", "packages": "13.2"}, "usual"),
        ({"packages": "13.2"}, "packages"),
        ({"home": "12.8", "path": None, "usual": "14.0", "packages": "13.0"}, "packages"),
    ],
)
def test_the_first_nvcc_13_is_taken(machine_with, tmp_path, releases, taken):
    machine_with(**releases)
    assert toolchain.nvcc() == tmp_path / taken / "bin/nvcc"


def test_an_older_toolkit_alone_is_refused_with_the_remedy(machine_with):
    machine_with(path="12.8")
    with pytest.raises(FileNotFoundError, match=r"nvcc 13 was not found: pip install 'opsmith\[toolkit\]'"):
        toolchain.nvcc()


def test_the_packaged_nvcc_builds_an_operator(source_at, tmp_path, monkeypatch):
    packaged = [folder for folder in nvidia_folders("bin") if (folder / "nvcc").exists()]
    if not packaged:
        pytest.skip("nvidia-cuda-nvcc is not installed")
    monkeypatch.setenv("CUDA_HOME", str(packaged[0].parent))
    source = source_at(tmp_path / "scale.cu").write(3, "__global__ void clear(float* x) { *x = 0; }")
    assert source.factor() == 3
    assert toolchain.nvcc().parent == packaged[0]
    assert not [
        folder for folder in toolchain.system_includes(None) if Path("/usr/local/cuda") in folder.parents
    ]
