"""The Zarr v3 side of a store's array: its metadata, the names of its files, and the index that ends each."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedckpt.common.checksums import CRC32C
from embedckpt.common.dtypes import TABLE_DTYPES, as_bytes
from embedckpt.storage.location import Location
from embedckpt.store.grid import Grid

METADATA = "zarr.json"

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZARR_TYPES = {*TABLE_DTYPES, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def metadata(grid: Grid) -> bytes:
    """Any type but a plain number is stored as its bytes, which then are the columns."""
    dtype, columns = (grid.dtype, grid.dim) if grid.dtype in _ZARR_TYPES else ("uint8", grid.row_bytes)
    sharding = {
        "chunk_shape": [*grid.block_shape, columns],
        "codecs": [_BYTES],
        "index_codecs": [_BYTES, {"name": "crc32c"}],
        "index_location": "end",
    }
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [*grid.shape[:2], columns],
        "dimension_names": ["shard", "row", "column"],
        "data_type": dtype,
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [*grid.file_shape, columns]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    return json.dumps(document).encode()


def file_name(grid: Grid, file: int) -> str:
    return "c.{}.{}.0".format(*grid.file_index(file))


def tail(grid: Grid, crcs: list[int]) -> bytes:
    """What follows a file's blocks: their CRCs, which Zarr readers skip, then Zarr's index and its CRC."""
    size = grid.block_cells * grid.row_bytes
    offsets = grid.block_order() * size
    index = np.stack([offsets, np.full_like(offsets, size)], axis=-1).astype("<u8").tobytes()
    return np.array(crcs, "<u4").tobytes() + index + CRC32C.of(index).to_bytes(4, "little")


def tail_size(grid: Grid) -> int:
    return 20 * grid.blocks + 4


def open_array(folder: Location) -> Any:
    """The array in tensorstore, or None if that cannot address the folder, as with a backslash in its path."""
    import tensorstore

    spec = {"driver": "zarr3", "kvstore": folder.kvstore(), "fill_missing_data_reads": False}
    try:
        return tensorstore.open(spec, read=True).result()
    except (ValueError, RuntimeError):
        return None


def fetch_blocks(array: Any, grid: Grid, file: int, blocks: NDArray[np.intp], cells: NDArray[np.uint8]) -> bool:
    """Read some blocks of a file into their places in `cells`, in one batch. False if tensorstore could not."""
    import tensorstore

    if array is None:
        return False
    (i, j), (shards, rows) = grid.file_index(file), grid.block_shape
    places = np.argsort(grid.block_order(), axis=None)[blocks]
    across, down = np.unravel_index(places, grid.block_order().shape)
    corners = zip(i * grid.file_shape[0] + across * shards, j * grid.file_shape[1] + down * rows, strict=True)
    with tensorstore.Batch() as batch:
        limit, depth, _ = grid.shape
        reads = [array[s : min(s + shards, limit), r : min(r + rows, depth)].read(batch=batch) for s, r in corners]
    for block, read in zip(blocks, reads, strict=True):
        if read.exception():
            return False
        values = np.ascontiguousarray(read.result())
        place = cells.reshape(grid.blocks, shards, rows, -1)[block]
        place[...] = 0  # a block can reach beyond the array
        place[: values.shape[0], : values.shape[1]] = as_bytes(values).reshape(*values.shape[:2], -1)
    return True
