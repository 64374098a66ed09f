#!/usr/bin/env bash
# Tests through slurm, with the variables of slurm_train.sh.
set -euo pipefail
if [ $# -lt 4 ]; then
    echo "usage: bash tools/slurm_test.sh PARTITION JOB_NAME CONFIG CHECKPOINT [options]" >&2
    exit 2
fi

tools=$(dirname "$0")
exec bash "$tools/slurm_launch.sh" "$1" "$2" "$tools/test.py" "${@:3}"
