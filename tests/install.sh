#!/bin/sh
# Install the last commit as a wheel and by its git URL, outside the checkout, and run the demo with each.
set -eu
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone -q "$checkout" clone
"${PYTHON:-python3}" -m venv venv
venv/bin/python -m pip wheel -q --no-deps -w wheels ./clone
for requirement in wheels/embedckpt-*.whl "git+file://$checkout"; do
    venv/bin/python -m pip install -q "$requirement"
    PATH="$work/venv/bin:$PATH" sh "$checkout/examples/demo.sh" "$work/output" > /dev/null
    venv/bin/python -c 'import importlib.util, embedckpt.ops; assert not importlib.util.find_spec("cli")'
    venv/bin/python -m pip uninstall -q -y embedckpt
    echo "ok: $requirement"
done
