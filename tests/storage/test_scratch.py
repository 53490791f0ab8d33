import errno
import os
from contextlib import closing

import pytest

from embedckpt.common.errors import StorageError
from embedckpt.storage.location import Location
from embedckpt.storage.scratch import Scratch
from tests.storage.holder import killed_after


def test_a_scratch_file_has_no_name(tmp_path):
    home = Location.parse(tmp_path / "new")
    with closing(Scratch(home).file("source.npz")) as file:
        file.write_at(3, b"def")
        file.write_at(0, b"abc")
        out = bytearray(4)
        file.read_into(1, out)
        assert (out, file.size, str(file), home.names()) == (b"bcde", 6, "source.npz", [])
        with pytest.raises(StorageError, match="cut short"):
            file.read_into(3, out)


def test_full_scratch_space_names_the_option(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "pwrite", full)
    with closing(Scratch(Location.parse(tmp_path)).file("x")) as file, pytest.raises(StorageError, match="--scratch"):
        file.write_at(0, b"x")


def test_a_killed_runs_folder_is_removed_by_the_next(tmp_path):
    home = Location.parse(tmp_path)
    with killed_after("held = Scratch(location).folder(); (held.__enter__() / 'a').make_folder()", home):
        pass
    assert home.names()
    with Scratch(home).folder() as folder:
        (folder / "b").make_folder()
    assert home.names() == []
