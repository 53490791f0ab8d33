"""Metadata files, each checked against the digest held by whatever points to it."""

from __future__ import annotations

import hashlib
from typing import TypeVar

from embedckpt.common.errors import DamagedDataError
from embedckpt.common.records import encode, from_json, parse_json
from embedckpt.common.sizes import MIB
from embedckpt.storage.buckets import objects
from embedckpt.storage.files import Bytes, InputFile, write_anew
from embedckpt.storage.location import Location

T = TypeVar("T")

MAX_METADATA_SIZE = 256 * MIB
REMEDY = "copy the store again, or load its tables anew"


class MissingFileError(DamagedDataError):
    """A file that the manifest leads to is not there."""


def digest(data: Bytes) -> str:
    return hashlib.sha256(data).hexdigest()  # type: ignore[arg-type]


def missing(location: Location) -> MissingFileError:
    return MissingFileError("a file of the store is missing", file=location, remedy=REMEDY)


def open_referenced(location: Location) -> InputFile:
    try:
        return InputFile(location)
    except (FileNotFoundError, NotADirectoryError):
        raise missing(location) from None


def check_digest(location: Location, data: Bytes, expected: str) -> None:
    if (found := digest(data)) != expected:
        raise DamagedDataError(
            "a file of the store fails its digest",
            file=location,
            expected=f"SHA-256 {expected}",
            found=found,
            remedy=REMEDY,
        )


def read_checked(location: Location, expected: str) -> bytes:
    if not location.is_remote:
        data = open_referenced(location).read_all(MAX_METADATA_SIZE)
    elif found := objects.get(location):
        data = found[0]
    else:
        raise missing(location)
    check_digest(location, data, expected)
    return data


def read_record(kind: type[T], location: Location, expected: str) -> T:
    return parse_record(kind, location, read_checked(location, expected))


def parse_record(kind: type[T], location: Location, data: bytes) -> T:
    try:
        return from_json(kind, parse_json(data))
    except ValueError as error:
        raise DamagedDataError(f"a file of the store is malformed: {error}", file=location, remedy=REMEDY) from None


def write_record(location: Location, record: object) -> str:
    """Write a record as JSON, and return its digest."""
    data = encode(record)
    write_anew(location, data)
    return digest(data)
