"""A repository of format version 1, which every later release must restore and add to."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.backup.helpers import as_saved, ids_in
from tests.checkpoints import assert_same_bits, tables_in
from tests.paths import DATA

FROZEN = DATA / "frozen" / "repository-v1"


@pytest.fixture(autouse=True)
def repository(cli):
    shutil.copytree(FROZEN / "repository", "repo")


@pytest.mark.parametrize("step", [1, 2])
def test_a_padded_stack_and_its_patch(cli, step):
    cli("backup", "restore", "repo", "out", "--name", "tf", "--step", step)
    with np.load(FROZEN / "expected" / f"tf-{step}.npz") as expected:
        assert as_saved("out")[1] == {key: values.tobytes() for key, values in expected.items()}
    assert Path(f"out/ckpt-{step}.meta").read_bytes() == b"a graph"
    report = cli("backup", "create", "repo", "out", "--name", "tf", "--json").json
    assert report["slots"][0]["changed_rows"] == 2 - step


def test_a_file(cli):
    cli("backup", "restore", "repo", "out.h5", "--name", "hdf5")
    assert Path("out.h5").read_bytes() == (FROZEN / "expected" / "hdf5.h5").read_bytes()


def test_a_table_that_grew(cli):
    cli("backup", "restore", "repo", "out.npz", "--name", "grown")
    assert_same_bits(tables_in("out.npz"), {"t/parameters": np.arange(172, dtype=np.float32).reshape(43, 4)})


def test_a_store(cli):
    cli("backup", "restore", "repo", "store", "--name", "store")
    cli("retrieve", "store", "out.npz")
    assert_same_bits(tables_in("out.npz"), tables_in(FROZEN / "expected" / "store.npz"))
    cli("accumulator", "take", "store", "--table-name", "user", "--num-required", 1, "--output", "sum.npy")
    assert (np.load("sum.npy") == 1).all()


def test_it_is_sound_and_can_be_pruned(cli):
    cli("backup", "prune", "repo", "--keep-last", 1)
    cli("verify", "repo")
    assert len(ids_in()) == 4
