#!/usr/bin/env bash
# Builds bundle/, which with this tree is all that an offline GPU host needs: see scripts/run_bundle.sh.
# The wheel is for the Python in .venv, so make that with the host's version (`make deps PYTHON=python3.12`).
set -euo pipefail
cd "$(dirname "$0")/.."

make wheel
mkdir -p bundle
rm -f bundle/*.whl
mv dist/opsmith-*.whl bundle/
cp build/tests/cpp/opsmith_tests bundle/
strip bundle/opsmith_tests
# What a host set up for PyTorch may lack: one of our dependencies, and one of PyTorch's operator samples'.
.venv/bin/python -m pip download --quiet --no-deps --dest bundle tomli-w expecttest
git describe --always --dirty --abbrev=12 > bundle/commit
du -sh bundle
