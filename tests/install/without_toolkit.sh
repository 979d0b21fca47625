#!/usr/bin/env bash
# Runs a command as if this machine had no CUDA toolkit, CMake, Ninja or make. Usage: without_toolkit.sh COMMAND...
# They are covered in a private mount namespace, so other processes still see them.
set -euo pipefail

cover_and_run() {
  local path
  for path in $(type -aP nvcc cmake ninja make gmake); do
    mount --bind /dev/null "$path"
  done
  for path in /usr/local/cuda* "${CUDA_HOME-}" "${CUDA_PATH-}"; do
    if [[ -d $path/nvvm ]]; then mount -t tmpfs none "$path"; fi
  done
  exec env -u CUDA_HOME -u CUDA_PATH -u CUDACXX -u LIBRARY_PATH -u LD_LIBRARY_PATH "$@"
}

exec unshare --map-root-user --mount bash -euc "$(declare -f cover_and_run); cover_and_run \"\$@\"" bash "$@"
