#!/usr/bin/env bash
# Tests in N processes: one a GPU over NCCL, or on CPUs over gloo.
set -euo pipefail
if [ $# -lt 3 ]; then
    echo "usage: bash tools/dist_test.sh CONFIG CHECKPOINT N [options of tools/test.py]" >&2
    exit 2
fi

exec bash "$(dirname "$0")/launch.sh" "$3" "$(dirname "$0")/test.py" "$1" "$2" "${@:4}"
