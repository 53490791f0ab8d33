#!/bin/sh
# A JAX SparseCore checkpoint moves from 4 v5p chips (16 cores) to 2 v6e chips (4 cores), and then into serving.
# Usage: sh examples/topology_change.sh [FOLDER]    It writes FOLDER/v6e and FOLDER/serving.safetensors, anew each time.
set -eu
checkpoint=$(dirname "$0")/../tests/data/jax/stacked-ftrl/source
out=${1:-demo-output}

run() {
    printf '\n$ embedckpt %s\n' "$*"
    embedckpt "$@"
}

run inspect "$checkpoint"
run convert "$checkpoint" "$out/v6e" --num-devices 2 --device-kind v6e --overwrite
run diff "$checkpoint" "$out/v6e"
run convert "$out/v6e" "$out/serving.safetensors" --weights-only --overwrite
