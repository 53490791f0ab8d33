"""A piece as it is stored: one whole array, and patches over it. The store's readers do the reading."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from embedckpt.backup.records import Piece
from embedckpt.backup.repository import as_repository
from embedckpt.common.dtypes import Array, as_bytes, numpy_dtype
from embedckpt.common.ranges import ceil_div
from embedckpt.layout.rowmap import RowMap
from embedckpt.layout.table import MAX_NAME_LENGTH, Table
from embedckpt.storage.location import Location
from embedckpt.store.arrays import ArrayReader, Rows
from embedckpt.store.ids import Ids, StoredIds, union
from embedckpt.store.manifest import Provenance, Segment
from embedckpt.store.segments import MARK_SPACING, StoredTable
from embedckpt.store.tables import Layer, TableReader

#: The one slot of every layer.
VALUES = "values"
ID_BYTES = 8

_STRETCH_MARKS = 2
_STRETCH_IDS = _STRETCH_MARKS * MARK_SPACING

#: Fills a contiguous array with these rows of a piece. Called from many threads.
RowReader: TypeAlias = Callable[[range, Array], None]
#: A layer's folder, and its number there.
LayerKey: TypeAlias = tuple[str, int]


def make_layer(folder: Location, index_digest: str, stored: StoredTable) -> Layer:
    segment = Segment(folder.name, index_digest, "patch" if stored.ids else "rows", (stored.id,), Provenance("backup"))
    return Layer(folder, segment, stored)


def key_of(layer: Layer) -> LayerKey:
    return layer.segment.name, layer.stored.id


def rows_in(layer: Layer) -> int:
    return layer.stored.slots[VALUES].grid.rows.rows


def patch_size(piece: Piece, rows: int) -> int:
    return rows * (piece.row_bytes + ID_BYTES)


class _SweepReader(TableReader):
    """Snapshots are read window after window, so the ids that one window looked up in a patch serve the next."""

    def read(self, slot: str, ids: Rows, out: Array) -> None:
        if not (isinstance(ids, range) and ids.step == 1 and ids):
            super().read(slot, ids, out)
            return
        for layer in self.layers:
            if not layer.stored.ids:
                self._overlay(layer, slot, ids, slice(None), out)
                continue
            marks, array = layer.stored.marks, self._array(layer, layer.stored.ids, "ids")
            first, stop = max(bisect_right(marks, ids.start) - 1, 0), bisect_left(marks, ids.stop)
            for stretch in range(first // _STRETCH_MARKS, ceil_div(stop, _STRETCH_MARKS)):
                patched, offset = _stretch(array, stretch), stretch * _STRETCH_IDS
                low, high = patched.searchsorted((ids.start, ids.stop)).tolist()
                self._overlay(layer, slot, range(offset + low, offset + high), patched[low:high] - ids.start, out)


@lru_cache(maxsize=96)
def _stretch(array: ArrayReader, number: int) -> Ids:
    return StoredIds(array, ()).read(number * _STRETCH_IDS, (number + 1) * _STRETCH_IDS)


class Chain:
    """`layers` are oldest first. With none, the piece is padding of the usual value."""

    def __init__(self, piece: Piece, layers: Sequence[Layer]) -> None:
        self.piece = piece
        self.layers = tuple(layers)
        self.patches = tuple(layer for layer in layers if layer.stored.ids)
        table = Table(piece.label[:MAX_NAME_LENGTH] or '""', piece.rows, piece.dim)
        self._reader = _SweepReader(table, RowMap(piece.rows), self.layers)

    @property
    def patch_bytes(self) -> int:
        return patch_size(self.piece, sum(map(rows_in, self.patches)))

    def read(self, rows: Rows, out: Array) -> None:
        """Fill the contiguous `out` with these rows, through their checksums."""
        if not self.layers:
            out[...] = self.piece.fill
            return
        with as_repository():
            self._reader.read(VALUES, rows, out)

    def read_bytes(self, offset: int, out: Array) -> None:
        read_flat(self.read, self.piece.dim, self.piece.dtype, offset, out)

    def patched_ids(self) -> Iterator[Ids]:
        """The ids that are in any patch, ascending, in runs."""
        return union([self._reader.ids_of(patch) for patch in self.patches])


def read_flat(read: RowReader, dim: int, dtype: str, offset: int, out: Array) -> None:
    """Fill `out` with the bytes at `offset` of a matrix that can only be read in whole rows."""
    data, kind = as_bytes(out), numpy_dtype(dtype)
    row_bytes = dim * kind.itemsize
    while data.size:
        row, skipped = divmod(offset, row_bytes)
        if not skipped and (count := data.size // row_bytes):
            size = count * row_bytes
            read(range(row, row + count), data[:size].view(kind).reshape(count, dim))
        else:
            size, whole = min(row_bytes - skipped, data.size), np.empty((1, dim), kind)
            read(range(row, row + 1), whole)
            data[:size] = as_bytes(whole)[skipped : skipped + size]
        data, offset = data[size:], offset + size
