"""Writing some rows of a table, with their ids: a patch, or a piece of an accumulator."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from embedckpt.common.dtypes import Array, numpy_dtype
from embedckpt.common.sizes import KIB
from embedckpt.layout.rowmap import RowMap
from embedckpt.storage.location import Location
from embedckpt.storage.overlapping import for_each
from embedckpt.store.array_writer import ArrayWriter
from embedckpt.store.grid import Grid
from embedckpt.store.ids import Ids
from embedckpt.store.segments import MARK_SPACING, StoredTable, array_name

#: The slot of a piece that says how many gradients had each row. It has one column.
COUNTS = "counts"
SUMS = "sums"

# Files of at most this size go to a bucket at once. Each thread that writes one keeps a buffer as large.
_SMALL_FILE = 256 * KIB


class PatchWriter:
    """Takes `count` rows in windows of `window` rows, which is about `most_rows`: in any order, from many threads."""

    def __init__(
        self,
        folder: Location,
        table: int,
        count: int,
        dim: int,
        dtypes: Mapping[str, str],
        most_rows: int,
        *,
        with_ids: bool = True,
    ) -> None:
        widest = max(dtypes.values(), key=lambda dtype: numpy_dtype(dtype).itemsize)
        grid = Grid.plan(RowMap(count), dim, widest, most_rows * dim * numpy_dtype(widest).itemsize)
        column = replace(grid, dim=1, dtype="int64", block_shape=grid.file_shape)
        self.folder = folder
        self.window = grid.cells
        self._table = table
        self._slots = {
            slot: ArrayWriter(
                folder / array_name(table, slot, position), replace(column if slot == COUNTS else grid, dtype=dtype)
            )
            for position, (slot, dtype) in enumerate(dtypes.items())
        }
        self._ids = ArrayWriter(folder / f"{table}.ids", column) if with_ids else None
        self._marks: list[int] = []

    def write(self, first: int, ids: Ids, slots: Mapping[str, Array]) -> None:
        def write(pair: tuple[ArrayWriter, Array]) -> None:
            pair[0].write(first, np.ascontiguousarray(pair[1], numpy_dtype(pair[0].grid.dtype)))

        arrays = [(writer, slots[slot]) for slot, writer in self._slots.items()]
        if self._ids:
            arrays.append((self._ids, ids))
            self._marks.extend(ids[-first % MARK_SPACING :: MARK_SPACING].tolist())
        at_once = len(arrays) if max(values.nbytes for _, values in arrays) <= _SMALL_FILE else 1
        for start in range(0, len(arrays), at_once):
            for_each(self.folder, write, arrays[start : start + at_once])

    def finish(self, stamp: str | None = None) -> StoredTable:
        arrays = for_each(self.folder, ArrayWriter.finish, filter(None, (*self._slots.values(), self._ids)))
        ids = arrays.pop() if self._ids else None
        return StoredTable(
            self._table, dict(zip(self._slots, arrays, strict=True)), stamp, ids, tuple(sorted(self._marks))
        )
