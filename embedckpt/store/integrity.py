"""Checking every byte of a store's arrays: metadata, tails, padding, and rows that later segments hide."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embedckpt.common.buffers import borrow
from embedckpt.common.checksums import CRC32C
from embedckpt.common.errors import DamagedDataError, quoted
from embedckpt.common.ranges import split
from embedckpt.common.sizes import MIB
from embedckpt.store import zarr
from embedckpt.store.arrays import Rows, open_file
from embedckpt.store.digests import REMEDY, read_checked
from embedckpt.store.inventory import Item

# Blocks are read and summed in steps that stay in the processor's cache.
_STEP = MIB


@dataclass(frozen=True, slots=True)
class Fault:
    """Damage to one file of an array."""

    item: Item
    error: DamagedDataError
    #: None for the array's metadata.
    file: int | None
    #: None if no block can be trusted.
    blocks: tuple[int, ...] | None = None

    def rows(self) -> Iterator[Rows]:
        """The rows of the array that it touches."""
        grid = self.item.array.grid
        ids = range(grid.rows.rows) if self.file is None else grid.file_ids(self.file)
        if self.file is None or self.blocks is None:
            yield ids
        elif grid.in_id_order:
            yield from (ids[block * grid.block_cells : (block + 1) * grid.block_cells] for block in self.blocks)
        else:
            yield ids.start + np.flatnonzero(np.isin(grid.cells_of(self.file) // grid.block_cells, self.blocks))


def files_of(item: Item) -> list[int | None]:
    """What `check_file` takes: None for the metadata, and then each file that exists."""
    return [None, *(file for file in range(len(item.array.grid)) if item.array.grid.file_ids(file))]


def check_file(item: Item, file: int | None) -> Fault | None:
    folder, grid = item.folder / item.array.name, item.array.grid
    size, bad = grid.block_cells * grid.row_bytes, []
    try:
        if file is None:
            read_checked(folder / zarr.METADATA, item.array.metadata_digest)
            return None
        source, crcs = open_file(folder, item.array, item.label, file)
        for blocks in split(range(grid.blocks), max(_STEP // size, 1)):
            data = borrow("store file", (len(blocks), size))
            source.read_into(blocks.start * size, data.reshape(-1))
            bad += [block for block, held in zip(blocks, data, strict=True) if CRC32C.of(held) != crcs[block]]
    except DamagedDataError as error:
        return Fault(item, error, file)
    if not bad:
        return None
    message = f"{quoted(item.label)} fails its checksum in {len(bad):,} of this file's {grid.blocks:,} blocks"
    return Fault(item, DamagedDataError(message, file=source, tensor=item.label, remedy=REMEDY), file, tuple(bad))
