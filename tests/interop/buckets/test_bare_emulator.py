"""gcp-storage-emulator as it comes, which ignores the conditions on writes: `--server bare-gcs`."""

import pytest

from tests import servers
from tests.checkpoints import FOUR


@pytest.fixture(autouse=True)
def _bare(server):
    if server.kind != "bare-gcs":
        pytest.skip("it needs --server bare-gcs")


def test_no_store_or_repository_is_written(cli, bucket):
    for command in (
        ["configure", f"{bucket}/store", "--layout", FOUR.config],
        ["convert", FOUR.path, f"{bucket}/store", "--to", "store", *FOUR.source_flags],
        ["backup", "create", f"{bucket}/repo", FOUR.path, *FOUR.source_flags],
    ):
        assert "conditional writes" in cli(*command, code=2).err
    assert servers.keys(bucket) == []
