"""Ranges of files, as files: for the libraries that parse zip and HDF5."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embedckpt.common.errors import EmbedckptError
from embedckpt.common.sizes import format_size
from embedckpt.formats.base import MAX_HEADER_SIZE
from embedckpt.formats.single_file.reading import damage
from embedckpt.storage.files import Readable, is_remote
from embedckpt.storage.read_ahead import ReadAhead


def read_bytes(file: Readable, offset: int, size: int) -> bytes:
    """Up to `size` bytes at `offset`."""
    data = bytearray(max(min(size, file.size - offset), 0))
    if data:
        file.read_into(offset, data)
    return bytes(data)


class Stream(io.RawIOBase):
    """A seekable file object that remembers its own failures, so that they are not taken for damage."""

    def __init__(self, file: Readable, *, to_the_end: bool = False) -> None:
        """`to_the_end` says that it will be read once, in order. One of a file in a bucket should be closed."""
        self.file = file
        self._ahead = ReadAhead(file, to_the_end=to_the_end) if is_remote(file) else None
        self._position = 0
        self._failure: BaseException | None = None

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
            raise OSError("an offset leads out of the file")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self.file.size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        if size > MAX_HEADER_SIZE:
            raise ValueError(f"{format_size(size)} of metadata, over the limit of {format_size(MAX_HEADER_SIZE)}")
        return super().read(size) or b""

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self.file.size - self._position, 0)]
        try:
            if view.nbytes:
                (self._ahead or self.file).read_into(self._position, view)
        except BaseException as error:
            self._failure = error
            raise
        self._position += view.nbytes
        return view.nbytes

    @contextmanager
    def blame(self, message: str, tensor: str | None = None) -> Iterator[None]:
        """Report whatever a library raises about these bytes as damage. Its classes of error are countless."""
        try:
            yield
        except EmbedckptError:
            raise
        except Exception as error:
            if self._failure:
                raise self._failure from None
            raise damage(self.file, message, tensor=tensor, found=str(error)[:300] or repr(error)) from error
        if self._failure:  # the library swallowed it
            raise self._failure
