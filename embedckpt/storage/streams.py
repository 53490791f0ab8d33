"""A file object over an object in a bucket."""

from __future__ import annotations

import errno
import io
from typing import Any

from embedckpt.storage.files import Readable
from embedckpt.storage.read_ahead import ReadAhead


class RangeStream(io.RawIOBase):
    def __init__(self, source: Readable) -> None:
        self._source = ReadAhead(source)
        self._position = 0

    def close(self) -> None:
        self._source.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Invalid argument")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._source.size - self._position, 0)]
        if view.nbytes:
            self._source.read_into(self._position, view)
        self._position += view.nbytes
        return view.nbytes
