"""Ranges of files, as files: for the libraries that parse zip and HDF5."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embedckpt.common.errors import EmbedckptError
from embedckpt.common.sizes import format_size
from embedckpt.formats.base import MAX_HEADER_SIZE
from embedckpt.formats.single_file.reading import damage
from embedckpt.storage.files import Readable
from embedckpt.storage.streams import RangeStream


def read_bytes(file: Readable, offset: int, size: int) -> bytes:
    """Up to `size` bytes at `offset`."""
    data = bytearray(max(min(size, file.size - offset), 0))
    if data:
        file.read_into(offset, data)
    return bytes(data)


class Stream(RangeStream):
    """A seekable file object that remembers its own failures, so that they are not taken for damage."""

    def __init__(self, file: Readable, *, to_the_end: bool = False) -> None:
        super().__init__(file, to_the_end=to_the_end)
        self._failure: BaseException | None = None

    def read(self, size: int | None = -1) -> bytes:
        left = max(self.file.size - self._position, 0)
        size = left if size is None or size < 0 else min(size, left)
        if size > MAX_HEADER_SIZE:
            raise ValueError(f"{format_size(size)} of metadata, over the limit of {format_size(MAX_HEADER_SIZE)}")
        return super().read(size) or b""

    def readinto(self, buffer: Any) -> int:
        try:
            return super().readinto(buffer)
        except BaseException as error:
            self._failure = error
            raise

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
