#!/usr/bin/env bash
# Runs the formatters, linters and type checker on the whole tree. With --fix, formats it instead.
set -euo pipefail
cd "$(dirname "$0")/.."

sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }
cxx=('*.h' '*.cpp' '*.cu' '*.cuh')

if [[ ${1-} == --fix ]]; then
  sources "${cxx[@]}" | xargs -0 clang-format -i
  ruff format --quiet
  ruff check --quiet --fix
  exit
fi

sources "${cxx[@]}" | xargs -0 clang-format --dry-run --Werror
ruff format --check --quiet
ruff check --quiet
mypy
python scripts/tidy.py
