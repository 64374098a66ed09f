#!/usr/bin/env bash
# Trains in N processes on this node: one a GPU over NCCL, or on CPUs over gloo.
# For several nodes, run it on each with NNODES, NODE_RANK, MASTER_ADDR and PORT.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: bash tools/dist_train.sh CONFIG N [options of tools/train.py]" >&2
    exit 2
fi

exec bash "$(dirname "$0")/launch.sh" "$2" "$(dirname "$0")/train.py" "$1" "${@:3}"
