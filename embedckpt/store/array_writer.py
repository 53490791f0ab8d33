"""Writing one array of a store."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from embedckpt.common.buffers import borrow
from embedckpt.common.checksums import CRC32C
from embedckpt.common.dtypes import Array, as_bytes
from embedckpt.storage.files import OutputFile, write_file
from embedckpt.storage.location import Location
from embedckpt.store import zarr
from embedckpt.store.arrays import StoredArray
from embedckpt.store.digests import digest
from embedckpt.store.grid import Grid


class ArrayWriter:
    def __init__(self, folder: Location, grid: Grid) -> None:
        self.grid = grid
        self._folder = folder
        self._digests = [""] * len(grid)
        folder.make_folder()

    def write(self, first: int, values: Array) -> None:
        """Write the file whose rows start at `first`, whole. Files may come in any order, from many threads."""
        grid = self.grid
        file = grid.file_of(first)
        if grid.file_ids(file) != range(first, first + len(values)):
            raise ValueError("a window must be exactly one file of the grid")
        data = as_bytes(self._arranged(file, as_bytes(values).reshape(len(values), -1)))
        size, view = grid.block_cells * grid.row_bytes, data.data
        tail = zarr.tail(grid, [CRC32C.of(view[start : start + size]) for start in range(0, data.size, size)])
        output = OutputFile(self._folder / zarr.file_name(grid, file))
        output.write_at(data.size, tail)  # first, so that no page is touched once the disk has started on it
        output.write_at(0, data)
        self._digests[file] = digest(tail)

    def _arranged(self, file: int, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        grid = self.grid
        if grid.in_id_order and len(rows) == grid.cells:
            return rows
        cells = borrow("store file", (grid.cells, grid.row_bytes))
        if grid.in_id_order:
            cells[: len(rows)], cells[len(rows) :] = rows, 0
            return cells
        sources = grid.ids_in_cells(file)
        np.take(rows, sources, axis=0, out=cells, mode="clip")
        if len(rows) < grid.cells:
            cells[sources >= len(rows)] = 0
        return cells

    def finish(self) -> StoredArray:
        if sum(map(bool, self._digests)) != sum(1 for _ in self.grid):
            raise ValueError(f"{self._folder} was not written in full")
        metadata = zarr.metadata(self.grid)
        write_file(self._folder / zarr.METADATA, metadata)
        return StoredArray(self._folder.name, self.grid, digest(metadata), tuple(self._digests))
