#!/usr/bin/env bash
# What the slurm_ scripts share: asks for GPUS GPUs, and runs launch.sh once on each of their nodes.
set -euo pipefail
GPUS=${GPUS:-8}
GPUS_PER_NODE=${GPUS_PER_NODE:-$((GPUS < 8 ? GPUS : 8))}
if ((GPUS % GPUS_PER_NODE)); then
    echo "GPUS=$GPUS is no multiple of GPUS_PER_NODE=$GPUS_PER_NODE" >&2
    exit 2
fi
export NNODES=$((GPUS / GPUS_PER_NODE))
read -ra srun_args <<< "${SRUN_ARGS:-}"

on_each_node='
    export NODE_RANK=$SLURM_NODEID
    export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    exec bash "$@"'
exec srun --partition="$1" --job-name="$2" --nodes="$NNODES" --ntasks-per-node=1 \
    --gres="gpu:$GPUS_PER_NODE" --cpus-per-task="$((${CPUS_PER_TASK:-5} * GPUS_PER_NODE))" \
    --kill-on-bad-exit=1 ${srun_args[@]+"${srun_args[@]}"} \
    bash -c "$on_each_node" bash "$(dirname "$0")/launch.sh" "$GPUS_PER_NODE" "${@:3}"
