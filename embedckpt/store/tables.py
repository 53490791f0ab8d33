"""Reading one table of a revision through its segments, the later over the earlier."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from embedckpt.common.buffers import borrow
from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.common.ranges import as_slice, intersect, positions
from embedckpt.layout.optimizers import GRADIENT_ACCUMULATORS
from embedckpt.layout.rowmap import RowMap
from embedckpt.layout.table import Table
from embedckpt.storage.location import Location
from embedckpt.store.arrays import ArrayReader, Rows, StoredArray
from embedckpt.store.ids import StoredIds, in_range
from embedckpt.store.lineage import advanced
from embedckpt.store.manifest import Segment
from embedckpt.store.segments import StoredTable


@dataclass(frozen=True, slots=True)
class Layer:
    """What one segment holds of one table."""

    folder: Location
    segment: Segment
    stored: StoredTable


class TableReader:
    """`layers` are oldest first. `read` may be called from many threads."""

    def __init__(self, table: Table, rows: RowMap, layers: Sequence[Layer]) -> None:
        self.table = table
        self.layers = layers
        self._rows = rows
        self._positions = {layer.segment.name: position for position, layer in enumerate(layers)}
        self._patches = [position for position, layer in enumerate(layers) if layer.segment.kind == "patch"]
        self._arrays: dict[tuple[str, str], ArrayReader] = {}

    def base_of(self, shard: int | None) -> list[Layer]:
        """The "rows" layers that show through: for one shard, or for any."""
        bases = {layer.segment.shard: layer for layer in self.layers if layer.segment.kind == "rows"}
        return list(bases.values()) if shard is None else [bases[s] for s in (shard, None) if s in bases][:1]

    def dtypes(self, shard: int | None) -> dict[str, str]:
        """The dtype of each slot that is there."""
        found: dict[str, str] = {}
        for layer in self.base_of(shard):
            for slot, array in layer.stored.slots.items():
                if found.setdefault(slot, array.grid.dtype) != array.grid.dtype:
                    raise RequestError(
                        f"the shards of table {quoted(self.table.name)} have different dtypes in slot {quoted(slot)}",
                        found=listed([found[slot], array.grid.dtype]),
                        remedy="load every shard from the same checkpoint",
                    )
        return found

    def lineage(self, base: Layer) -> str | None:
        """The state of the rows that a base layer gives: its source, and the patches that came after it."""
        later = self._patches[bisect_right(self._patches, self._positions[base.segment.name]) :]
        return advanced(base.stored.lineage, (self.layers[position].stored.lineage for position in later))

    def grain(self, slot: str) -> int:
        """The rows of a band: one block of every shard."""
        grid = array.grid if self.layers and (array := self.layers[0].stored.slots.get(slot)) else None
        return grid.rows.shards * grid.block_shape[1] if grid and grid.rows.interleaved else 1

    def read(self, slot: str, ids: Rows, out: Array) -> None:
        """Fill the contiguous `out` with the rows of these ascending ids, all of which must be loaded."""
        if not len(ids):
            return
        for layer in self.layers:
            if layer.segment.kind == "patch":
                if slot in layer.stored.slots:
                    self._overlay(layer, slot, *self.ids_of(layer).find(ids), out)
            elif layer.segment.shard is None:
                self._overlay(layer, slot, ids, slice(None), out)
            else:
                self._overlay(layer, slot, *_in_shard(self._rows.shard_ids(layer.segment.shard), ids), out)

    def _overlay(self, layer: Layer, slot: str, rows: Rows, where: slice | NDArray[np.intp], out: Array) -> None:
        if not len(rows):
            return
        if slot not in layer.stored.slots and slot == GRADIENT_ACCUMULATORS:
            out[where] = self.table.initial_value(slot)
            return
        array = self._array(layer, layer.stored.slots[slot], slot)
        if array.grid.row_bytes != out[:1].nbytes:
            return  # an older dtype, in rows that a later layer covers: `dtypes` has seen to that
        if isinstance(where, slice) and out[where].flags.c_contiguous:
            array.read(rows, out[where])
        else:
            staged = borrow("rows", (len(rows), out.shape[1]), out.dtype)
            array.read(rows, staged)
            out[where] = staged

    def _array(self, layer: Layer, stored: StoredArray, label: str) -> ArrayReader:
        key = layer.segment.name, stored.name
        if key not in self._arrays:
            self._arrays[key] = ArrayReader(layer.folder, stored, f"{self.table.name}/{label}")
        return self._arrays[key]

    def ids_of(self, patch: Layer) -> StoredIds:
        assert patch.stored.ids is not None
        return StoredIds(self._array(patch, patch.stored.ids, "ids"), patch.stored.marks)


def _in_shard(shard: range, ids: Rows) -> tuple[Rows, slice | NDArray[np.intp]]:
    """The rows of a shard that are for these ids, and where among the ids they belong."""
    if isinstance(ids, range):
        shared = intersect(shard, ids)
        return positions(shared, shard), as_slice(positions(shared, ids))
    where, rows = in_range(shard, ids)
    return rows, where
