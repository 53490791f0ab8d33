"""A step on whole tables in memory, on several threads: all of it, or none."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from embedckpt.common.buffers import borrow
from embedckpt.common.dtypes import Array
from embedckpt.common.sizes import MIB
from embedckpt.optimizers.gradients import RowGradients
from embedckpt.optimizers.rules import Slots
from embedckpt.optimizers.settings import Settings
from embedckpt.optimizers.step import step_tile, tiles

#: Up to this size, the space for a slot's old rows stays with the calling thread for its next step.
_MOST_KEPT = 128 * MIB


def step_in_place(settings: Settings, tables: Slots, gradients: RowGradients, threads: int) -> None:
    """Update the touched rows of C-contiguous [rows, dim] arrays, one for each of `settings.slots`.

    A tile of rows is written back while it is still in the cache, before later tiles are known to be good. So the
    old rows are kept, and put back if anything is raised. Tiles share no rows and do not depend on `threads`, so
    neither does the result, nor which error is raised.
    """
    dim = gradients.activation_gradients.shape[1]
    saved = {name: _space(name, (len(gradients), dim), table) for name, table in tables.items()}
    written: list[slice] = []

    def update(tile: slice) -> None:
        rows, sums = gradients.rows[tile], gradients.sums(tile)
        # The rows are in range; with the default mode, take would fill a buffer of its own and copy that.
        old = {name: table.take(rows, axis=0, out=saved[name][tile], mode="clip") for name, table in tables.items()}
        new = {name: borrow(f"new {name}", sums.shape, table.dtype) for name, table in tables.items()}
        step_tile(settings, old, sums, rows, new)
        written.append(tile)
        for name, table in tables.items():
            _put(table, rows, new[name])

    work = tiles(len(gradients), dim)
    pool = ThreadPoolExecutor(threads)
    try:
        list((pool.map if threads > 1 and len(work) > 1 else map)(update, work))
    except BaseException:
        pool.shutdown(cancel_futures=True)
        for tile in written:
            for name, table in tables.items():
                _put(table, gradients.rows[tile], saved[name][tile])
        raise
    pool.shutdown()


def _space(slot: str, shape: tuple[int, int], table: Array) -> Array:
    if shape[0] * shape[1] * table.itemsize > _MOST_KEPT:
        return np.empty(shape, table.dtype)
    return borrow(f"saved {slot}", shape, table.dtype)


def _put(table: Array, rows: Array, values: Array) -> None:
    """`table[rows] = values`, faster, by moving each row as one element."""
    row = np.dtype((np.void, table.shape[1] * table.itemsize))
    table.view(row).put(rows, values.view(row), mode="clip")
