#!/usr/bin/env bash
# What the dist_ and slurm_ scripts share: starts N processes of a program on this node.
set -euo pipefail

exec "${PYTHON:-python}" -m hopmm.cli.launch --nproc-per-node="$1" \
    --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" "${@:2}"
