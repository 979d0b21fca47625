#!/usr/bin/env bash
# On a GPU host with PyTorch and pytest: installs bundle/ into a scratch folder and runs the chosen stages.
#
#   scripts/run_bundle.sh [tests] [sweep] [-- COMMAND...]
#
# With no arguments it runs both. The records are in $RESULTS (default: benchmarks/results).
# PYTEST_ARGS and SWEEP_ARGS are passed on. COMMAND runs last, with the bundle installed.
set -uo pipefail
cd "$(dirname "$0")/.."

site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
python3 -m pip install --quiet --no-index --no-deps --no-compile --root-user-action ignore --target "$site" bundle/*.whl || exit
export PYTHONPATH=$site PATH=$site/bin:$PATH PYTHONUNBUFFERED=1 OPSMITH_CACHE=$site/cache OPSMITH_REQUIRE_GPU=1
OPSMITH_COMMIT=$(<bundle/commit)
export OPSMITH_COMMIT OPSMITH_DATA=${OPSMITH_DATA:-$PWD/bundle/data} RESULTS=${RESULTS:-benchmarks/results}
mkdir -p "$RESULTS"

stage_tests() {
  local status=0
  LD_LIBRARY_PATH=$site/opsmith/lib:${LD_LIBRARY_PATH-} bundle/opsmith_tests --gtest_brief=1 || status=1
  OMP_NUM_THREADS=2 python3 -m pytest -q -n "${JOBS:-12}" --dist worksteal -m "gpu and not timing" ${PYTEST_ARGS-} || status=1
  python3 -m pytest -q -m "gpu and timing" ${PYTEST_ARGS-} || status=1
  return $status
}

stage_sweep() {
  python3 scripts/sweep.py --results "$RESULTS" ${SWEEP_ARGS-}
}

[[ $# -gt 0 ]] || set -- tests sweep
failed=0
while [[ $# -gt 0 ]]; do
  case $1 in
    tests | sweep) "stage_$1" || failed=1 ;;
    --) "${@:2}" || failed=1; break ;;
    *) echo "unknown stage '$1': choose from tests and sweep" >&2; exit 2 ;;
  esac
  shift
done
exit $failed
