#!/usr/bin/env bash
# prepare_instance.sh v1 CATEGORY ONNX VNNLIB
# The rules allow no analysis here. This only compiles the prover, if this machine has not yet.
set -euo pipefail
[ $# = 4 ] && [ "$1" = v1 ] || { echo "usage: prepare_instance.sh v1 CATEGORY ONNX VNNLIB" >&2; exit 1; }
here=$(cd -- "$(dirname -- "$0")" && pwd)
PATH="$here/.venv/bin:$PATH"

vere-spec compile
