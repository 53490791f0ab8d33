"""`verify` and `diff` on stores and backup repositories."""

from pathlib import Path

import numpy as np
import pytest

import embedckpt
from tests.checkpoints import Case

LAYOUT = """
sharding = "mod"
num_shards = 3

[[tables]]
name = "t"
rows = {rows}
dim = 8
optimizer = "adagrad"
hyperparameters = {{ learning_rate = 0.1 }}
"""


def save(path, rows=50, changed=(), value=1):
    weights = np.random.default_rng(0).normal(size=(rows, 8)).astype(np.float32)
    weights[list(changed)] += value
    np.savez(path, **{"t/parameters": weights, "t/accumulators": np.ones_like(weights), "bias": np.float32([1, 2])})
    return path


def configure(cli, rows=50):
    Path("layout.toml").write_text(LAYOUT.format(rows=rows))
    cli("configure", "store", "--layout", "layout.toml")


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def stored_files(folder):
    paths = Path(folder).resolve().rglob("*")
    return sorted(path for path in paths if path.is_file() and path.stat().st_size and "leases" not in path.parts)


def each_harm(folder):
    """Flip bytes of every file, cut it short and remove it, and mend it after each."""
    for path in stored_files(folder):
        sound = path.read_bytes()
        for position in (0, len(sound) // 2, -1):
            flip(path, position)
            yield path
            path.write_bytes(sound)
        path.write_bytes(sound[:-1])
        yield path
        path.unlink()
        yield path
        path.write_bytes(sound)


def damaged_files(report):
    return {Path(finding.file).resolve() for finding in report.findings if finding.kind == "damage"}


def test_harm_to_any_file_of_a_store_is_caught(cli):
    configure(cli)
    cli("load", "store", save("a.npz"))
    cli("load", "store", "a.npz", "--num-shards", 3, "--shard-id", 1)
    np.savez("batch.npz", row_ids=[3, 20], gradients=np.ones((2, 8), np.float32))
    cli("update", "store", "batch.npz", "--table-name", "t", "--once", "key")
    cli("accumulator", "apply", "store", "batch.npz", "--table-name", "t", "--local-step", 0)
    assert len(stored_files("store")) > 20
    for path in each_harm("store"):
        assert damaged_files(embedckpt.verify("store")) == {path}
    cli("verify", "store")


def test_damage_in_a_store_is_placed_by_id(cli):
    configure(cli, 30_000)
    cli("load", "store", save("a.npz", 30_000, [17], np.nan))
    np.savez("batch.npz", row_ids=[3, 20_000], gradients=np.ones((2, 8), np.float32))
    cli("update", "store", "batch.npz", "--table-name", "t")
    patch, whole = sorted(Path("store").glob("data/*/0.accumulators/c.*"), key=lambda path: path.stat().st_size)
    flip(patch, 0)
    flip(whole, 0)
    first, second, third = cli("verify", "store", "--json", code=3).json["findings"]
    assert (first["table"], first["slot"], first["first_ids"]) == ("t", "accumulators", list(range(0, 30, 3)))
    assert first["last_id"] == 3 * (first["rows"] - 1) < 10_000
    assert (second["slot"], second["first_ids"]) == ("accumulators", [3, 20_000])
    assert (third["kind"], third["first_ids"]) == ("nan", [17])


def test_a_partly_loaded_store_is_verified_as_far_as_it_goes(cli):
    configure(cli)
    assert "nothing has been loaded" in cli("verify", "store").err
    save("a.npz", changed=[4, 5], value=np.nan)
    cli("load", "store", "a.npz", "--num-shards", 3, "--shard-id", 0)
    assert "never loaded" in cli("verify", "store").err
    cli("load", "store", "a.npz", "--num-shards", 3, "--shard-id", 1)
    assert cli("verify", "store", "--json", code=1).json["findings"][0]["first_ids"] == [4]


def test_updates_may_pass_the_step_that_was_loaded(cli):
    np.savez(
        "a.npz", **{"f/parameters": np.ones((9, 1), "f4"), "f/last_hit_step": np.zeros((9, 1), "f4")}, global_step=5
    )
    np.savez("batch.npz", row_ids=[3], gradients=np.ones((1, 1), np.float32))
    cli("convert", "a.npz", "store", "--to", "store")
    settings = [f"--set={each}" for each in ("tau=0.1", "max_delta=100", "outlier_threshold=10")]
    cli("update", "store", "batch.npz", "--table-name", "f", "--global-step", 6, *settings)
    cli("verify", "store")
    cli("compact", "store")
    cli("verify", "store")


@pytest.fixture
def snapshots(cli):
    """Three of one series, each with more rows changed."""
    for number in range(3):
        cli("backup", "create", "repo", save(f"{number}.npz", changed=[7, 30][:number]))
    return embedckpt.verify("repo").snapshots


def test_harm_to_any_file_of_a_repository_names_the_snapshots_that_are_lost(cli, snapshots):
    assert len(snapshots) == 3
    for number, path in enumerate(each_harm("repo")):
        report = embedckpt.verify("repo")
        assert damaged_files(report) == {path}
        if path.name != "repository.json" and number % 5 == 0:
            lost = []
            for snapshot in snapshots:
                try:
                    embedckpt.backup_restore("repo", "out.npz", snapshot=snapshot, overwrite=True)
                except embedckpt.DamagedDataError:
                    lost.append(snapshot)
            assert report.damaged_snapshots == tuple(lost)


def test_a_repository_is_read_once_and_damage_is_placed(cli, snapshots):
    whole = cli("verify", "repo", "--snapshot", snapshots[0], "--json").json["bytes"]
    assert cli("verify", "repo", "--json").json["bytes"] < 1.5 * whole
    row = np.load("2.npz")["t/parameters"][30].tobytes()
    (patch,) = (path for path in stored_files("repo") if path.read_bytes().startswith(row))
    flip(patch, 0)
    (finding,) = cli("verify", "repo", "--json", code=3).json["findings"]
    assert [finding[key] for key in ("table", "slot", "first_ids", "snapshots")] == [
        "t",
        "parameters",
        [30],
        [snapshots[2]],
    ]
    assert f"Damage touches 1 of 3 snapshots: {snapshots[2]}" in cli("verify", "repo", code=3).out
    cli("verify", "repo", "--snapshot", snapshots[1])


def test_the_newest_snapshot_of_each_series_has_its_values_checked(cli, snapshots):
    cli("convert", save("bad.npz", changed=[2], value=np.inf), "store", "--to", "store")
    cli("backup", "create", "repo", "store", "--name", "other")
    report = cli("verify", "repo", "--json", code=1).json
    assert [(each["kind"], each["snapshots"]) for each in report["findings"]] == [("infinity", report["snapshots"][3:])]
    assert report["damaged_snapshots"] == []
    cli("verify", "repo", "--table-name", "nothing", code=2)


def test_snapshots_can_be_compared(cli, snapshots):
    cli("diff", "repo", "2.npz")
    report = cli("diff", "repo", "repo", "--a-snapshot", snapshots[0], "--json", code=1).json
    assert report["tables"][0]["slots"][0]["first_ids"] == [7, 30]
    for name in ("sparsecore-stacked", "tf1-four-optimizers"):
        cli("backup", "create", name, Case(name).path)
        cli("diff", Case(name).path, name)
        assert cli("inspect", name, "--stats", "--json").json["tables"][0]["stats"]["rows"]
