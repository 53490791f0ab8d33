"""RowMap against the frameworks' formulas, written out one id at a time."""

import random

import numpy as np
import pytest

from embedckpt.layout.rowmap import RowMap


def random_case(rng, kind):
    """A map, and for each id its (shard, row in the shard, row of the tensor)."""
    rows, shards = rng.randint(0, 60), rng.randint(1, 12)
    starts = [h * (rows // shards) + min(h, rows % shards) for h in range(shards + 1)]
    if kind == "div":
        places = [(h, r - starts[h], r) for h in range(shards) for r in range(starts[h], starts[h + 1])]
        return RowMap(rows, shards), places
    if kind == "mod":
        places = [(r % shards, r // shards, starts[r % shards] + r // shards) for r in range(rows)]
        return RowMap(rows, shards, True), places
    rotation, offset = rng.randrange(shards), rng.choice([0, 8, 24])
    stride = offset + rows // shards + rng.randint(1, 9)
    owners = [(r + rotation) % shards for r in range(rows)]
    places = [(h, r // shards, h * stride + offset + r // shards) for r, h in enumerate(owners)]
    return RowMap(rows, shards, True, rotation, stride, offset), places


@pytest.mark.parametrize("kind", ["div", "mod", "sparsecore"])
def test_every_view_of_a_placement_agrees_with_the_formula(kind):
    rng = random.Random(kind)
    for _ in range(400):
        row_map, places = random_case(rng, kind)
        shards, offsets = row_map.locate(np.arange(row_map.rows))
        assert list(zip(shards, offsets, strict=True)) == [place[:2] for place in places]
        for shard in range(row_map.shards):
            ids = row_map.shard_ids(shard)
            start = row_map.shard_start(shard)
            assert [places[r] for r in ids] == [(shard, j, start + j) for j in range(len(ids))]
        assert sum(len(row_map.shard_ids(shard)) for shard in range(row_map.shards)) == row_map.rows
        if row_map.in_id_order:
            assert [place[2] for place in places] == list(range(row_map.rows))
        for step in (1, 1, row_map.shards, rng.randint(2, 15)):
            ids = range(rng.randint(0, 20), rng.randint(0, row_map.rows), step)
            runs = list(row_map.runs(ids))
            found = sorted(pair for rows, where in runs for pair in zip(where, rows, strict=True))
            assert found == [(position, places[r][2]) for position, r in enumerate(ids)]
            assert len(runs) <= row_map.shards and all(rows for rows, _ in runs)


@pytest.mark.parametrize("interleaved", [False, True])
def test_uneven_and_empty_shards(interleaved):
    assert [len(RowMap(103, 4, interleaved).shard_ids(h)) for h in range(4)] == [26, 26, 26, 25]
    assert [len(RowMap(2, 4, interleaved).shard_ids(h)) for h in range(4)] == [1, 1, 0, 0]


def test_ids_past_32_bits():
    row_map = RowMap(2**40 - 3, 1000)
    ids = np.array([0, 2**32, 2**40 - 4])
    assert [row_map.shard_ids(int(h))[j] for h, j in zip(*row_map.locate(ids), strict=True)] == ids.tolist()
