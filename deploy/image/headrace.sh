#!/bin/sh
# The image's `headrace` command. Numba ignores a cache that it cannot write to, so the compiled kernels
# are copied out of the root file system, which may be read-only.
set -eu
home=$(dirname "$(readlink -f "$0")")
. "$home/target.sh"

export NUMBA_CACHE_DIR="${TMPDIR:-/tmp}/headrace-kernels"
if [ ! -d "$NUMBA_CACHE_DIR" ]; then
  # Renamed into place, so that a container killed here finds no half-copied cache at its restart.
  if ! cp -RT "$home/kernels" "$NUMBA_CACHE_DIR.$$"; then
    echo "headrace: ${TMPDIR:-/tmp} must be writable; mount a tmpfs or an emptyDir there" >&2
    exit 1
  fi
  mv "$NUMBA_CACHE_DIR.$$" "$NUMBA_CACHE_DIR"
fi
exec "$home/bin/headrace" "$@"
