#!/bin/sh
# The tables of a TensorFlow SparseCore checkpoint move to JAX, with their optimizer slots.
# Usage: sh examples/tensorflow_to_jax.sh [FOLDER]    It writes FOLDER/jax and FOLDER/jax-like, anew each time.
set -eu
checkpoint=$(dirname "$0")/../tests/data/tensorflow/sparsecore-stacked
out=${1:-demo-output}

run() {
    printf '\n$ embedckpt %s\n' "$*"
    embedckpt "$@"
}

# With no JAX checkpoint at hand: JAX's usual names. The notes say what was assumed about the model.
run convert "$checkpoint" "$out/jax" --to orbax --num-devices 2 --device-kind v6e --overwrite
run diff "$checkpoint" "$out/jax" --tables-only

# With one, nothing is assumed: it gives the tree, the spec and the dense weights. Use one that your model saved just
# after it was initialised; here the output above stands in for it.
run convert "$checkpoint" "$out/jax-like" --like "$out/jax" --overwrite
run diff "$checkpoint" "$out/jax-like" --tables-only
