"""A file object over bytes that can be read by range."""

from __future__ import annotations

import errno
import io
from typing import Any

from embedckpt.storage.files import Readable, is_remote
from embedckpt.storage.read_ahead import ReadAhead


class RangeStream(io.RawIOBase):
    def __init__(self, file: Readable, *, to_the_end: bool = False) -> None:
        """`to_the_end` says that it will be read once, in order. One of a file in a bucket should be closed."""
        self.file = file
        self._ahead = ReadAhead(file, to_the_end=to_the_end) if is_remote(file) else None
        self._position = 0

    def close(self) -> None:
        if self._ahead:
            self._ahead.close()
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.file.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "an offset leads out of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.file.size - self._position, 0)]
        if view.nbytes:
            (self._ahead or self.file).read_into(self._position, view)
        self._position += view.nbytes
        return view.nbytes
