"""The test servers themselves."""

from tests.servers import download, keys, remove, upload


def test_folders_go_up_and_come_down(bucket, tmp_path):
    (tmp_path / "up/inner").mkdir(parents=True)
    (tmp_path / "up/inner/a").write_bytes(b"first")
    (tmp_path / "up/b").write_bytes(b"")
    assert keys(bucket) == []
    upload(tmp_path / "up", f"{bucket}/folder")
    assert keys(bucket) == ["folder/b", "folder/inner/a"]
    assert (download(f"{bucket}/folder", tmp_path / "down") / "inner/a").read_bytes() == b"first"
    assert download(f"{bucket}/folder/inner/a", tmp_path / "one").read_bytes() == b"first"
    remove(f"{bucket}/folder/inner")
    assert keys(bucket) == ["folder/b"]
