#!/usr/bin/env bash
# Trains in N processes: one a GPU over NCCL, or on CPUs over gloo.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: bash tools/dist_train.sh CONFIG N [options of tools/train.py]" >&2
    exit 2
fi

exec "${PYTHON:-python}" -m hopmm.cli.launch --nproc-per-node="$2" --master-port="${PORT:-29500}" \
    "$(dirname "$0")/train.py" "$1" "${@:3}"
