#!/usr/bin/env bash
# Trains through slurm. GPUS (8), GPUS_PER_NODE (8), CPUS_PER_TASK (5 a GPU) and SRUN_ARGS shape the job.
set -euo pipefail
if [ $# -lt 4 ]; then
    echo "usage: bash tools/slurm_train.sh PARTITION JOB_NAME CONFIG WORK_DIR [options]" >&2
    exit 2
fi

tools=$(dirname "$0")
exec bash "$tools/slurm_launch.sh" "$1" "$2" "$tools/train.py" "$3" --work-dir "$4" "${@:5}"
