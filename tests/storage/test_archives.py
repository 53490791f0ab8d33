import io
import tarfile

import numpy as np
import pytest

from embedckpt.common.errors import DamagedDataError, EmbedckptError, RequestError, StorageError
from embedckpt.storage.archives import is_archive, unpack
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location

FILES = {"./a/b": b"one", "c": bytes(range(256)) * 9, "a/empty": b""}


def member(name, kind=tarfile.REGTYPE, size=0):
    info = tarfile.TarInfo(name)
    info.type, info.size, info.linkname = kind, size, "c"
    return info


def archive(files=FILES, mode="w:gz", extra=None):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as tar:
        for name, contents in files.items():
            tar.addfile(member(name, size=len(contents)), io.BytesIO(contents))
        if extra:
            tar.addfile(extra)
    return data.getvalue()


def unpacked(folder, data):
    (folder / "in").write_bytes(data)
    target = Location(str(folder / "out" / "inner"))
    target.remove()
    target.make_folder()
    total = unpack(InputFile(Location(str(folder / "in"))), target)
    files = {path: (folder / "out" / "inner" / path).read_bytes() for path in target.walk()}
    assert total == sum(map(len, files.values()))
    return files


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_unpacks(tmp_path, mode):
    assert unpacked(tmp_path, archive(mode=mode)) == {name.removeprefix("./"): data for name, data in FILES.items()}
    assert is_archive(Location(str(tmp_path / "in")))


@pytest.mark.parametrize("data", [b"", b"\x1f\x8b", b"\x1f\x8b junk" * 9, b"PK" * 400])
def test_other_files_are_no_archives(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert not is_archive(Location(str(tmp_path / "file")))
    assert not is_archive(Location(str(tmp_path)))


@pytest.mark.parametrize("name", ["../up", "a/../../up", "{tmp}/out/up", "c", "c/below", "a", "", "x" * 300, "d/" * 70])
def test_refuses_bad_names(tmp_path, name):
    with pytest.raises(RequestError):
        unpacked(tmp_path, archive(extra=member(name.format(tmp=tmp_path))))
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["inner"]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE])
def test_refuses_links_and_devices(tmp_path, kind):
    with pytest.raises(RequestError, match="not a plain file"):
        unpacked(tmp_path, archive(extra=member("odd", kind)))


def test_refuses_absurd_sizes_before_using_the_space(tmp_path):
    with pytest.raises(StorageError, match="no room"):
        unpacked(tmp_path, member("huge", size=1 << 60).tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(DamagedDataError):
        unpacked(tmp_path, member("header", tarfile.XHDTYPE, 1 << 32).tobuf(tarfile.GNU_FORMAT))


def test_every_cut_is_damage(tmp_path):
    gzipped, plain = archive(), archive(mode="w")
    for data in [gzipped[:n] for n in range(2, len(gzipped), 7)] + [plain[:n] for n in range(256, 5000, 256)]:
        with pytest.raises(DamagedDataError):
            unpacked(tmp_path, data)


def test_a_flipped_bit_never_changes_the_files(tmp_path):
    good, rng = archive(), np.random.default_rng(0)
    expected = unpacked(tmp_path, good)
    for at in rng.integers(len(good), size=100):
        data = bytearray(good)
        data[at] ^= 1 << rng.integers(8)
        try:
            assert unpacked(tmp_path, data) == expected
        except EmbedckptError as error:
            assert error.exit_code == 3
