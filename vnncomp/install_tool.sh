#!/usr/bin/env bash
# install_tool.sh v1
# Installs this checkout into vnncomp/.venv, and compiles the prover. PYTHON may name a Python of 3.11 or later.
set -euo pipefail
[ "${1:-}" = v1 ] || { echo "usage: install_tool.sh v1" >&2; exit 1; }
here=$(cd -- "$(dirname -- "$0")" && pwd)

"${PYTHON:-python3}" -m venv "$here/.venv"
"$here/.venv/bin/python" -m pip install "$here/.."
"$here/prepare_instance.sh" v1 none none none
