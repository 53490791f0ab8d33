"""Finding the stored bytes of each chunk of an array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from embedckpt.common.checksums import CRC32C
from embedckpt.common.errors import DamagedDataError, quoted
from embedckpt.formats.base import Box, Tensor
from embedckpt.formats.extents import describe_box
from embedckpt.formats.orbax.documents import COPY_AGAIN
from embedckpt.formats.orbax.zarr import Shards, ZarrArray, grid
from embedckpt.storage.files import Readable, Section
from embedckpt.storage.kvstore import read_range
from embedckpt.storage.location import Location

CRC_SIZE = 4
_ABSENT = [2**64 - 1] * 2


class Values(Protocol):
    def get(self, key: str, /) -> Readable | None: ...


@dataclass(frozen=True, slots=True)
class Database:
    """The values of one tree by key, whether they are in OCDBT or in plain files."""

    folder: Location
    values: Values
    #: The same, as a tensorstore kvstore spec.
    spec: Mapping[str, Any]
    #: Whether its writer left out chunks that hold only the fill value.
    may_lack_chunks: bool


@dataclass(frozen=True, slots=True)
class StoredArray:
    tensor: Tensor
    zarr: ZarrArray
    database: Database
    prefix: str

    def damage(self, problem: str, box: Box, file: object, found: str | None = None) -> DamagedDataError:
        key = self.tensor.key
        message = f"tensor {quoted(key)} {problem} in {describe_box(box)}"
        return DamagedDataError(message, file=file, tensor=key, found=found, remedy=COPY_AGAIN)


@dataclass(frozen=True, slots=True)
class Chunk:
    #: Its part of the array, without padding. A scalar has one axis here.
    box: Box
    #: Its encoding without the CRC; None if it was left out for holding only the fill value.
    data: Readable | None
    checksum: int | None = None


def positions(shape: Sequence[int], block: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The position of each block in the grid that covers `shape`, in row-major order."""
    return itertools.product(*map(range, grid(shape, block))) if all(shape) else iter(())


def box_at(position: Sequence[int], block: Sequence[int], shape: Sequence[int]) -> Box:
    axes = zip(position, block, shape, strict=True)
    return tuple((at * step, min((at + 1) * step, length)) for at, step, length in axes) or ((0, 1),)


def locate(array: StoredArray) -> list[Chunk]:
    """All chunks of an array. One that is missing or has an impossible size is damage."""
    zarr = array.zarr
    block = zarr.shards.shape if zarr.shards else zarr.chunk_shape
    chunks: list[Chunk] = []
    for position in positions(zarr.shape, block):
        value = array.database.values.get(array.prefix + zarr.key(position))
        if zarr.shards and value:
            chunks += _in_shard(array, zarr.shards, position, value)
        else:
            chunks.append(_chunk(array, box_at(position, block, zarr.shape), value))
    return chunks


def _chunk(array: StoredArray, box: Box, value: Readable | None) -> Chunk:
    zarr = array.zarr
    if value is None and not array.database.may_lack_chunks:
        raise array.damage("lacks its chunk", box, array.database.folder)
    if value is None or zarr.unusual:
        return Chunk(box, value)
    size = value.size - CRC_SIZE * zarr.crc
    if size <= 0 or (not zarr.zstd and size != zarr.chunk_nbytes):
        raise array.damage("has a chunk of the wrong size", box, value, f"{value.size:,} bytes")
    return Chunk(box, Section(value, 0, size), _stored_crc(value, size)) if zarr.crc else Chunk(box, value)


def _stored_crc(value: Readable, offset: int) -> int:
    return int.from_bytes(read_range(value, offset, CRC_SIZE), "little")


def _in_shard(array: StoredArray, shards: Shards, shard: Sequence[int], value: Readable) -> Iterator[Chunk]:
    zarr = array.zarr
    whole, counts = box_at(shard, shards.shape, zarr.shape), grid(shards.shape, zarr.chunk_shape)
    size = 16 * math.prod(counts)
    spare = value.size - size - CRC_SIZE * shards.index_crc
    if spare < 0:
        raise array.damage("is cut short", whole, value, f"{value.size:,} bytes")
    start = spare if shards.index_at_end else 0
    index = read_range(value, start, size)
    if shards.index_crc and CRC32C.of(index) != _stored_crc(value, start + size):
        raise array.damage("has a shard index that fails its checksum", whole, value)
    entries = np.frombuffer(index, "<u8").reshape(-1, 2).tolist()
    for inner, entry in zip(positions(shards.shape, zarr.chunk_shape), entries, strict=True):
        position = [outer * count + at for outer, count, at in zip(shard, counts, inner, strict=True)]
        box = box_at(position, zarr.chunk_shape, zarr.shape)
        if any(low >= high for low, high in box):
            continue
        if entry != _ABSENT and sum(entry) > value.size:
            raise array.damage("has a shard index that points past its end", box, value)
        yield _chunk(array, box, None if entry == _ABSENT else Section(value, *entry))
