#!/bin/sh
# A vocabulary refresh: rows and their optimizer state follow their tokens.
# Usage: sh examples/vocabulary_refresh/run.sh [FOLDER]    It writes the checkpoint FOLDER/refreshed.
set -eu
here=$(dirname "$0")
checkpoint=$here/../checkpoint
out=${1:-demo-output}/refreshed

embedckpt convert "$checkpoint" "$out" --source-layout "$checkpoint/config.pbtxt" --edits "$here/edits.toml" --overwrite
embedckpt inspect "$out"
