"""A file object over bytes that are read by range."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from embedckpt.storage.files import Readable


class RangeStream(io.RawIOBase):
    def __init__(self, source: Readable) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._source.size - self._position, 0)]
        if view.nbytes:
            self._source.read_into(self._position, view)
        self._position += view.nbytes
        return view.nbytes
