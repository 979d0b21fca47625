#!/usr/bin/env bash
# Installs Opsmith as a user would, each time into a new environment outside the checkout, and uses it there.
# Usage: try_installs.sh [wheel] [sdist] [git]. The last two each build from nothing; git takes what is committed.
set -euo pipefail
cd "$(dirname "$0")/../.."
checkout=$PWD
without_toolkit=$checkout/tests/install/without_toolkit.sh
python=$checkout/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Replaces the environment, and the cache, with one that holds these requirements.
install() {
  printf '\n=== %s\n' "$*"
  rm -rf "$scratch/my env"
  "$python" -m venv "$scratch/my env"
  cd "$scratch/my env"
  export OPSMITH_CACHE=$PWD/cache
  $machine bin/pip install --quiet --no-compile "$@"
  bin/pip list --format=freeze | grep -E '^(numpy|torch|nvidia.cuda.(nvcc|runtime))=='
}

try_commands() {
  $machine bin/opsmith report matmul
  $machine bin/opsmith new first
  $machine bin/opsmith check first
  for template in "$@"; do
    $machine bin/opsmith new "from_$template" --template "$template"
    $machine bin/python -c "import opsmith; opsmith.load('from_$template')"
  done
}

try_imports() {
  for order in "$@"; do
    $machine bin/python "$checkout/tests/install/try_imports.py" $order
  done
}

wheel() {
  make wheel
  local built
  built=$(ls -t "$checkout"/dist/opsmith-*.whl | head -1)

  machine=$without_toolkit
  install "$built"
  try_imports opsmith

  machine=env
  install "$built[check]" torch==2.11.0
  try_imports "torch opsmith" "opsmith torch"
  try_commands cuda

  machine=$without_toolkit
  install "$built[check,toolkit]"
  try_imports "torch opsmith" "opsmith torch"
  try_commands cuda cute cudnn
}

sdist() {
  make sdist
  local built
  built=$(ls -t "$checkout"/dist/opsmith-*.tar.gz | head -1)
  echo "Comparing the tracked files (<) with the sdist's (>)"
  diff <({ git ls-files ':!.ci' ':!python/opsmith/_ops'
    git ls-files 'ops/*.py' 'ops/*/extended/*' | sed 's|^|python/opsmith/_|'; } | sort) \
    <(tar -tf "$built" | cut -d/ -f2- | grep -vx PKG-INFO | sort)

  machine=$without_toolkit
  install "$built[check,toolkit]" torch==2.11.0
  try_commands cuda
}

git_url() {
  machine=env
  install "opsmith[check] @ git+file://localhost${checkout// /%20}@$(git rev-parse HEAD)"
  try_commands cuda
}

make deps
(($#)) || set -- wheel sdist git
for source in "$@"; do
  cd "$checkout"
  case $source in
    wheel | sdist) "$source" ;;
    git) git_url ;;
    *) echo "there is no source '$source': choose from wheel, sdist and git" >&2 && exit 2 ;;
  esac
done
echo "Every install works."
