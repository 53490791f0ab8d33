"""The examples of `convert` run as they are written."""

import os
import subprocess
import sys

import pytest

from tests.checkpoints import Case, assert_same_bits
from tests.jax_checkpoints import FTRL, Saved, expected_of
from tests.paths import ROOT


@pytest.mark.parametrize(
    ("example", "output", "expected"),
    [
        ("topology_change.sh", "v6e", expected_of(FTRL)),
        ("tensorflow_to_jax.sh", "jax-like", Case("sparsecore-stacked").expected),
    ],
    ids=["topology", "tensorflow"],
)
def test_an_example_gives_the_right_tables(tmp_path, example, output, expected):
    command = tmp_path / "embedckpt"
    command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m embedckpt_cli "$@"\n')
    command.chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", ROOT / "examples" / example, tmp_path / "new"], env=environment, check=True)
    saved = Saved(tmp_path / "new" / output)
    assert {stack.num_sparsecores for stack in saved.stacks.values()} == {4}
    assert_same_bits(saved.logical(), expected)
