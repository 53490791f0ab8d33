import math

import numpy as np
import pytest

from embedckpt.analysis.statistics import exact_sum
from tests.checkpoints import Case, random_bits


@pytest.fixture
def arrays(cli):
    rng = np.random.default_rng(0)
    weights, accumulators = rng.normal(size=(100, 5)).astype("f4"), np.full((100, 5), 0.1, "f4")
    accumulators[[0, 4, 8, 9], 1] = 2
    weights[7], weights[8, :2] = 0, (np.nan, np.inf)
    np.savez("in.npz", **{"t/parameters": weights, "t/accumulators": accumulators})
    return weights, accumulators


def test_stats_are_those_of_numpy(cli, arrays):
    cli("convert", "in.npz", "store", "--to", "store", "--sharding", "mod", "--num-shards", 4)
    assert cli("inspect", "store", "--json").json["tables"][0]["stats"] is None
    stats = cli("inspect", "store", "--stats", "--json").json["tables"][0]["stats"]
    assert (stats["trained_rows"], stats["shard_rows"], stats["shard_trained_rows"]) == (4, [25] * 4, [3, 1, 0, 0])
    for slot, values, initial in zip(stats["slots"], arrays, (0.01, 0.96), strict=True):
        finite, norms = values[np.isfinite(values)].astype(float), np.linalg.norm(values.astype(float), axis=1)
        assert (slot["min"], slot["max"], slot["initial_share"]) == (finite.min(), finite.max(), initial)
        assert (slot["mean"], slot["non_finite_values"]) == (pytest.approx(finite.mean()), values.size - finite.size)
        histogram = slot["row_norms"]
        assert histogram["counts"] == np.histogram(norms[np.isfinite(norms)], histogram["edges"])[0].tolist()
        assert sum(histogram["counts"]) + histogram["zero_rows"] + histogram["non_finite_rows"] == 100
    drawn = cli("inspect", "store", "--stats").out
    assert f"0 │{'█' * 32}│ 3" in drawn
    assert "(1 zero, 1 not finite)" in drawn


def test_stats_of_a_partly_loaded_store(cli, arrays):
    cli("configure", "store", "--from", "in.npz", "--sharding", "mod", "--num-shards", 4)
    assert cli("inspect", "store", "--stats", "--json").json["tables"][0]["stats"] is None
    cli("load", "store", "in.npz", "--num-shards", 4, "--shard-id", 1)
    stats = cli("inspect", "store", "--stats", "--json").json["tables"][0]["stats"]
    assert (stats["shard_rows"], stats["shard_trained_rows"]) == ([0, 25, 0, 0], [0, 1, 0, 0])


@pytest.mark.parametrize("name", ["sparsecore-stacked", "bfloat16", "tf1-four-optimizers"])
def test_stats_leave_out_padding(cli, name):
    case = Case(name)
    tables = cli("inspect", case.path, "--stats", "--json", *case.source_flags).json["tables"]
    ranges = {f"{t['name']}/{s['name']}": (s["min"], s["max"]) for t in tables for s in t["stats"]["slots"]}
    assert ranges == {key: (values.min(), values.max()) for key, values in case.expected.items()}


@pytest.mark.parametrize("seed", range(5))
def test_sums_are_exact(seed):
    values = random_bits(np.random.default_rng(seed), 500)
    values = values[np.isfinite(values)].astype(float) / 3
    assert float(exact_sum(values)) == math.fsum(values)
    assert exact_sum(np.concatenate([values, [1e-300], -values])) == 1e-300
