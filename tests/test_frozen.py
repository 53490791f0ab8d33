"""What format version 1 wrote, every later release must read whole. The samples are never regenerated."""

import shutil

import numpy as np
import pytest

from tests.checkpoints import Case, assert_same_bits, tables_in
from tests.formats import bundles
from tests.paths import DATA

STORE = DATA / "frozen" / "store-v1"
FILES = DATA / "frozen" / "files-v1"
WORDS = Case("tf1-dense-slots")


def test_a_store_with_a_shard_a_patch_a_key_and_a_held_gradient(cli):
    case = Case("tf1-grad-accum")
    shutil.copytree(STORE / "store", "store")
    cli("verify", "store")
    assert not cli(
        "configure", "store", "--layout", case.config, "--sharding", "mod", "--num-shards", 3, "--json"
    ).json["created"]
    assert cli("update", "store", STORE / "batch.npz", "--once", "step-42", "--json").json["already_applied"] == [
        "user"
    ]
    cli("retrieve", "store", "all.npz", "--grad-accum-debug")
    found, expected = tables_in("all.npz"), case.expected
    momenta = 0.9 * expected["user/momenta"][4] + 1
    np.testing.assert_allclose(found["user/momenta"][4], momenta, rtol=1e-6)
    np.testing.assert_allclose(
        found["user/parameters"][4], expected["user/parameters"][4] - 0.05 * (1 + 0.9 * momenta), rtol=1e-5
    )
    assert_same_bits(*({key: np.delete(rows, 4, 0) for key, rows in each.items()} for each in (found, expected)))
    cli("retrieve", "store", "back")
    assert bundles.open_bundle("back").contents.tensors == bundles.open_bundle(case.path).contents.tensors
    assert bundles.read("back")["dense/kernel"] == bundles.read(case.path)["dense/kernel"]
    cli("accumulator", "take", "store", "--table-name", "user", "--num-required", 1, "--output", "sum.npz")
    assert (np.load("sum.npz")["row_ids"].tolist(), np.load("sum.npz")["gradients"].tolist()) == ([4], [[1, 1, 1]])


@pytest.mark.parametrize("name", ["tables.npz", "tables.h5", "tables.safetensors", "tf", "orbax"])
def test_our_files_give_their_tables_and_settings(cli, name):
    cli("convert", FILES / name, "all.npz")
    assert_same_bits(tables_in("all.npz"), WORDS.expected)
    assert cli("inspect", FILES / name, "--json").json["tables"][0]["hyperparameters"]["momentum"] == 0.9
    cli("diff", FILES / name, WORDS.path, "--b-layout", WORDS.config)


@pytest.mark.parametrize(
    ("name", "case"),
    [("tables.npz", WORDS), ("tables.h5", WORDS), ("tables.safetensors", WORDS), ("bfloat16.npz", Case("bfloat16"))],
)
def test_our_files_lead_back_to_their_checkpoint(cli, name, case):
    cli("convert", FILES / name, "back", "--to", "tf")
    assert bundles.read("back") == bundles.read(case.path)
    assert bundles.open_bundle("back").contents.tensors == bundles.open_bundle(case.path).contents.tensors


def test_a_file_of_stacked_tables_leads_back_to_its_stacks(cli):
    case = Case("sparsecore-stacked")
    cli("convert", FILES / "stacked.npz", "back", "--to", "tf")
    cli("diff", "back", case.path)
    assert cli("inspect", "back", "--json").json["placement"] == cli("inspect", case.path, "--json").json["placement"]


def test_shard_files(cli):
    cli("configure", "store", "--from", FILES / "shard-0.npz")
    for shard in (1, 0):
        cli("load", "store", FILES / f"shard-{shard}.npz")
    cli("retrieve", "store", "back", "--to", "tf")
    assert bundles.read("back") == bundles.read(WORDS.path)
