"""A file in memory, of which only the pages that were written take room. h5py lays a new file out in it."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

_PAGE = 4096


class Image(io.RawIOBase):
    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def _advance(self, buffer: Any) -> Iterator[tuple[int, slice, memoryview]]:
        """The page, the place in it and the part of the buffer, for each page that the buffer spans from here on."""
        view = memoryview(buffer).cast("B")
        while view.nbytes:
            page, start = divmod(self._position, _PAGE)
            some, view = view[: _PAGE - start], view[_PAGE - start :]
            self._position += some.nbytes
            yield page, slice(start, start + some.nbytes), some

    def readinto(self, buffer: Any) -> int:
        start = self._position
        for page, where, some in self._advance(buffer):
            some[:] = self._pages[page][where] if page in self._pages else bytes(some.nbytes)
        return self._position - start

    def write(self, buffer: Any) -> int:
        start = self._position
        for page, where, some in self._advance(buffer):
            self._pages.setdefault(page, bytearray(_PAGE))[where] = some
        self.size = max(self.size, self._position)
        return self._position - start

    def at(self, span: range) -> bytes:
        self.seek(span.start)
        return self.read(len(span)) or b""
