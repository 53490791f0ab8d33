"""Reading one array of a store. No byte is handed out before its CRC has been checked."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from embedckpt.common.buffers import borrow
from embedckpt.common.checksums import CRC32C
from embedckpt.common.dtypes import Array, as_bytes
from embedckpt.common.errors import DamagedDataError, quoted
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location
from embedckpt.store import zarr
from embedckpt.store.digests import REMEDY, check_digest, open_referenced, read_checked
from embedckpt.store.grid import Grid

#: Row numbers in ascending order.
Rows: TypeAlias = range | NDArray[np.int64]

# Blocks that fill at least this share of their span are read in one piece, with the others between them.
_DENSE = 1 / 4


@dataclass(frozen=True, slots=True)
class StoredArray:
    """What an index records of an array."""

    #: Its folder, beside the index.
    name: str
    grid: Grid
    metadata_digest: str
    #: The digest of each file's tail, which holds the CRCs of its blocks. Empty for a file with no ids.
    file_digests: tuple[str, ...]


class ArrayReader:
    """`label` names the array in messages."""

    def __init__(self, segment: Location, stored: StoredArray, label: str) -> None:
        self.grid = stored.grid
        self._folder = segment / stored.name
        self._stored = stored
        self._label = label
        read_checked(self._folder / zarr.METADATA, stored.metadata_digest)

    def read(self, rows: Rows, out: Array) -> None:
        """Fill the contiguous `out` with these rows."""
        if not len(rows):
            return
        target, done = as_bytes(out).reshape(len(rows), -1), 0
        while done < len(rows):
            file = self.grid.file_of(int(rows[done]))
            ids = self.grid.file_ids(file)
            stop = bisect_left(rows, ids.stop, done)
            if stop == done:
                raise ValueError(f"row {rows[done]} is outside {self._folder}")
            self._read_from(file, ids.start, rows[done:stop], target[done:stop])
            done = stop

    def _read_from(self, file: int, first: int, rows: Rows, out: NDArray[np.uint8]) -> None:
        grid = self.grid
        among = slice(rows.start - first, rows[-1] + 1 - first, rows.step) if isinstance(rows, range) else rows - first
        cells = borrow("store file", (grid.cells, grid.row_bytes))
        if grid.in_id_order and isinstance(among, slice):
            self._load(file, range(among.start // grid.block_cells, (among.stop - 1) // grid.block_cells + 1), cells)
            out[...] = cells[among]
            return
        wanted = np.asarray(among) if grid.in_id_order else grid.cells_of(file)[among]
        blocks: Rows = range(int(wanted.min()) // grid.block_cells, int(wanted.max()) // grid.block_cells + 1)
        if len(wanted) < _DENSE * len(blocks) * grid.block_cells:
            touched = np.flatnonzero(np.bincount(wanted // grid.block_cells))
            blocks = touched if len(touched) < _DENSE * len(blocks) else blocks
        self._load(file, blocks, cells, is_scattered=not isinstance(rows, range) and not grid.in_id_order)
        np.take(cells, wanted, axis=0, out=out, mode="clip")

    def _load(self, file: int, blocks: Rows, cells: NDArray[np.uint8], is_scattered: bool = False) -> None:
        """Read and check these blocks of a file, each into its own place in `cells`.

        Ids that are scattered over shards are fetched by tensorstore, which keeps many reads in flight. A shard is
        not: once tensorstore has started its threads a process cannot fork, and programs fork a worker per shard.
        """
        data, size = as_bytes(cells), self.grid.block_cells * self.grid.row_bytes
        source, crcs = open_file(self._folder, self._stored, self._label, file)
        if isinstance(blocks, range):
            source.read_into(blocks.start * size, data[blocks.start * size : blocks.stop * size])
        elif not (is_scattered and zarr.fetch_blocks(self._zarr, self.grid, file, blocks, cells)):
            for start in (blocks * size).tolist():
                source.read_into(start, data[start : start + size])
        view = data.data
        for block in blocks if isinstance(blocks, range) else blocks.tolist():
            if (found := CRC32C.of(view[block * size : (block + 1) * size])) != crcs[block]:
                ids = self.grid.file_ids(file)
                raise DamagedDataError(
                    f"{quoted(self._label)} fails its checksum within stored rows {ids.start:,} to {ids[-1]:,}",
                    file=source,
                    tensor=self._label,
                    expected=f"CRC-32C {crcs[block]:08x} for block {block}",
                    found=f"{found:08x}",
                    remedy=REMEDY,
                )

    @cached_property
    def _zarr(self) -> Any:
        return zarr.open_array(self._folder)


def open_file(folder: Location, stored: StoredArray, label: str, file: int) -> tuple[InputFile, list[int]]:
    """A file of an array, and the CRCs of its blocks."""
    grid = stored.grid
    source = open_referenced(folder / zarr.file_name(grid, file))
    size = grid.cells * grid.row_bytes + zarr.tail_size(grid)
    if source.size != size:
        raise DamagedDataError(
            f"a file of {quoted(label)} has the wrong size",
            file=source,
            tensor=label,
            expected=f"{size:,} bytes",
            found=f"{source.size:,} bytes",
            remedy=REMEDY,
        )
    tail = source.read(size - zarr.tail_size(grid), zarr.tail_size(grid))
    check_digest(source.location, tail, stored.file_digests[file])
    return source, np.frombuffer(tail, "<u4", grid.blocks).tolist()
