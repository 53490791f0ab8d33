"""`diff` and `verify` of interleaved tables in a bucket."""

from dataclasses import replace

import numpy as np
import pytest

import embedckpt
from tests import servers
from tests.pieces import save_tables, small_pieces, sparsecore  # noqa: F401


@pytest.mark.usefixtures("cli", "small_pieces")
def test_they_find_the_same_as_in_a_folder_and_read_shard_by_shard(bucket, proxy, tmp_path):
    arrays = save_tables("a.npz", [1000, 70])
    arrays["t0/linears"][[5, 300, 999], 2] = 1
    np.savez("b.npz", **arrays)
    for name, devices in (("a", 4), ("b", 8)):
        embedckpt.convert(f"{name}.npz", name, to="tf", **sparsecore(devices, 2))
        servers.upload(tmp_path / name, f"{bucket}/{name}")
    found = embedckpt.diff(f"{bucket}/a", f"{bucket}/b").tables
    assert found == embedckpt.diff("a", "b").tables
    assert found[0].slots[2].first_ids == (5, 300, 999)
    proxy.set()
    findings = embedckpt.verify(f"{bucket}/b").findings
    assert proxy.requests < 250  # windows of consecutive ids would take over 400
    assert findings
    assert [replace(f, file=None) for f in findings] == [replace(f, file=None) for f in embedckpt.verify("b").findings]
