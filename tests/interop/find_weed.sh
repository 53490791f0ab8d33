#!/bin/sh
# Print the path of SeaweedFS's `weed`. If there is none on PATH, install it from conda-forge into the folder $1.
set -eu
command -v weed && exit
if [ ! -x "$1/bin/weed" ]; then
    installer=$(command -v micromamba || command -v mamba || command -v conda) || {
        echo "SeaweedFS was not found: put weed on PATH, pass WEED=/path/to/weed, or install micromamba" >&2
        exit 1
    }
    "$installer" create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "seaweedfs>=4.18" >&2
fi
echo "$1/bin/weed"
