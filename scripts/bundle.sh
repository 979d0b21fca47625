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
# The checker, PyTorch's operator samples and the sweep need them, and a host set up for PyTorch may lack them.
.venv/bin/python -m pip download --quiet --no-deps --dest bundle cloudpickle expecttest pyelftools
git describe --always --dirty --abbrev=12 > bundle/commit
du -sh bundle
