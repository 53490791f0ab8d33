#!/bin/sh
# Print a Python that is 3.12 or later: one on PATH, or else one of pyenv's.
for python in python3.12 python3.13 python3 "$(pyenv root 2>/dev/null)"/versions/3.1[2-9]*/bin/python; do
    if "$python" -c 'import sys, venv; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
        echo "$python"
        break
    fi
done
