#!/bin/sh
# The main job: a TensorFlow checkpoint into a sharded store, and back.
# Usage: sh examples/demo.sh [FOLDER]    It writes FOLDER/store, FOLDER/back and two files, anew each time.
set -eu
checkpoint=$(dirname "$0")/checkpoint
out=${1:-demo-output}
rm -rf "$out/store" "$out/back" "$out/all.npz" "$out/shard.h5"

run() {
    printf '\n$ embedckpt %s\n' "$*"
    embedckpt "$@"
}

run configure "$out/store" --layout "$checkpoint/config.pbtxt" --sharding mod --num-shards 3
run load "$out/store" "$checkpoint"
run inspect "$out/store"
run retrieve "$out/store" "$out/all.npz"
run retrieve "$out/store" "$out/shard.h5" --table-name user --num-shards 3 --shard-id 1 --grad-accum-debug
run retrieve "$out/store" "$out/back" --to tf
run diff "$checkpoint" "$out/back" --a-layout "$checkpoint/config.pbtxt"
