"""The file beside an index that holds our annotation. It speaks for that very index and no other."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from embedckpt.common import records
from embedckpt.common.errors import DamagedDataError
from embedckpt.formats.base import MAX_HEADER_SIZE
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location


@dataclass(frozen=True, slots=True)
class _SideFile:
    index_sha256: str
    annotation_sha256: str
    annotation: str


def _describe(annotation: str, digest: str) -> _SideFile:
    return _SideFile(digest, hashlib.sha256(annotation.encode("utf-8", "surrogatepass")).hexdigest(), annotation)


def encode_annotation(annotation: str, digest: str) -> bytes:
    return records.encode(_describe(annotation, digest))


def read_annotation(location: Location, digest: str) -> str | None:
    """The annotation of the index with this digest, if it has one."""
    if not location.is_file():
        return None
    try:
        found = records.from_json(_SideFile, records.parse_json(InputFile(location).read_all(MAX_HEADER_SIZE)))
        if found != _describe(found.annotation, digest):
            raise ValueError("it fails its checksum")
    except ValueError as error:
        raise DamagedDataError(
            f"the description of the checkpoint is damaged: {error}",
            file=location,
            remedy="copy the file again, or remove it and describe the checkpoint with the --source options",
        ) from None
    return found.annotation
