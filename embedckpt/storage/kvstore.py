"""Values by key, readable by range: the files of a folder, or the values of an OCDBT database."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from embedckpt.common.errors import (
    ConflictError,
    DamagedDataError,
    EmbedckptError,
    StorageError,
)
from embedckpt.storage.files import Bytes, InputFile, Readable
from embedckpt.storage.location import Location

OCDBT_MANIFEST = "manifest.ocdbt"

_SYSTEM_FAILURES = ("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "UNAVAILABLE")


@dataclass(frozen=True, slots=True)
class Held:
    """Bytes in memory. `label` names where they came from."""

    label: str
    data: bytes

    def __str__(self) -> str:
        return self.label

    @property
    def size(self) -> int:
        return len(self.data)

    def read_into(self, offset: int, out: Bytes) -> None:
        memoryview(out)[:] = memoryview(self.data)[offset : offset + len(out)]  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Lost:
    """A value whose data file is gone. That is an error only for whoever reads it."""

    label: str
    size: int

    def __str__(self) -> str:
        return self.label

    def read_into(self, offset: int, out: Bytes) -> None:
        raise DamagedDataError("this data file is missing", file=self, remedy="copy the whole checkpoint again")


def read_range(value: Readable, offset: int, size: int) -> bytes:
    data = bytearray(size)
    value.read_into(offset, data)
    return bytes(data)


def read_ranges(sections: Sequence[Readable]) -> Iterator[bytes]:
    return (read_range(section, 0, section.size) for section in sections)


def pin_files(folder: Location) -> dict[str, InputFile]:
    """Every file below a folder, as it is now, by relative path. Its own entries may be links to folders."""
    files = {}
    try:
        for name in folder.names():
            child = folder / name
            for path in [name] if child.is_file() else [f"{name}/{below}" for below in child.walk()]:
                files[path] = InputFile(folder / path)
    except FileNotFoundError as error:
        raise ConflictError(
            "the folder changed while it was being read",
            file=folder,
            remedy="run this again once its writer has finished",
        ) from error
    return files


def ocdbt_spec(folder: Location) -> dict[str, Any]:
    return {"driver": "ocdbt", "base": folder.kvstore()}


def move_into_ocdbt(folder: Location, files: Iterable[tuple[str, Location]]) -> None:
    """Make a database in `folder` from (key, file) pairs, holding one file in memory and then removing it."""
    import tensorstore as ts

    try:
        database = ts.KvStore.open(ocdbt_spec(folder)).result()
        for key, location in files:
            with open(location.path, "rb") as file:
                database.write(key, file.read()).result()
            location.remove()
    except ValueError as error:
        raise StorageError("the OCDBT database cannot be written", file=folder, found=_gist(error)) from error


def tensorstore_failure(error: ValueError, message: str, file: object, tensor: str | None = None) -> EmbedckptError:
    """Our error for one that tensorstore raised while reading."""
    if str(error).startswith(_SYSTEM_FAILURES):
        return StorageError(message, file=file, tensor=tensor, found=_gist(error))
    remedy = "copy the whole checkpoint again, or use another step"
    return DamagedDataError(message, file=file, tensor=tensor, found=_gist(error), remedy=remedy)


def _gist(error: ValueError) -> str:
    """tensorstore's message without the source locations and specs that follow it."""
    return str(error).split(" [source locations=")[0].split(" [tensorstore_spec=")[0][:400]
