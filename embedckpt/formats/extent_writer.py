"""Writing tensors as raw row-major bytes at known offsets."""

from __future__ import annotations

import threading
from typing import Protocol

from embedckpt.common.buffers import borrow
from embedckpt.common.checksums import Crc, PiecewiseCrc
from embedckpt.common.dtypes import Array, as_bytes
from embedckpt.formats.extents import Extent, Tiling, describe_box, gather_crc, small_blocks
from embedckpt.storage.files import Bytes


class Writable(Protocol):
    def write_at(self, offset: int, data: Bytes) -> None: ...


class ExtentWriter:
    """Writes windows of tensors in any order, and keeps each extent's CRC."""

    def __init__(self, crc: Crc | None) -> None:
        self._crc = crc
        self._lock = threading.Lock()
        self._unfinished: dict[Extent[Writable], PiecewiseCrc] = {}
        self._finished: dict[Extent[Writable], int] = {}

    def write(self, tiling: Tiling[Writable], start: int, values: Array) -> None:
        for extent, first, view in tiling.pieces(start, values):
            position = first * values.itemsize
            if view.flags.c_contiguous:
                self._write_piece(extent, position, view)
                continue
            for block in small_blocks(view):
                staged = borrow("extent", block.shape, block.dtype)
                staged[...] = block
                self._write_piece(extent, position, staged)
                position += staged.nbytes

    def _write_piece(self, extent: Extent[Writable], position: int, values: Array) -> None:
        data = as_bytes(values)
        if self._crc:
            value = self._crc.of(data)
            with self._lock:
                whole = gather_crc(self._unfinished, self._crc, extent, range(position, position + data.size), value)
                if whole is not None:
                    self._finished[extent] = whole
        extent.file.write_at(extent.offset + position, data)

    def checksum(self, extent: Extent[Writable]) -> int:
        """The CRC of an extent that has been written in full, after its `seed`."""
        value = self._finished.get(extent)
        if not extent.size:
            return extent.seed
        if value is None or self._crc is None:
            raise ValueError(f"{extent.key} {describe_box(extent.box)} was not written in full")
        return self._crc.join(extent.seed, value, extent.size) if extent.seed else value
