#!/usr/bin/env bash
# run_instance.sh v1 CATEGORY ONNX VNNLIB RESULT TIMEOUT
# The competition takes any exit code but 0 for an error, so the answer is in RESULT alone.
# VERE_SPEC_OPTIONS may hold more options, such as "--device cuda --arithmetic real".
set -euo pipefail
[ $# = 6 ] && [ "$1" = v1 ] || { echo "usage: run_instance.sh v1 CATEGORY ONNX VNNLIB RESULT TIMEOUT" >&2; exit 1; }
PATH="$(cd -- "$(dirname -- "$0")" && pwd)/.venv/bin:$PATH"
read -r -a options <<<"${VERE_SPEC_OPTIONS:-}"

if [ "$5" -ef "$3" ] || [ "$5" -ef "$4" ]; then
    echo "run_instance.sh: RESULT would overwrite an input" >&2
    exit 1
fi
mkdir -p -- "$(dirname -- "$5")"
echo timeout >"$5"  # what stands if the harness ends this script
vere-spec verify --quiet --result "$5" --timeout "$6" ${options[@]+"${options[@]}"} -- "$3" "$4" ||
    case $? in
        1 | 3) ;;
        *) echo error >"$5" ;;
    esac
