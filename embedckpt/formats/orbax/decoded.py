"""Compressed arrays, decoded once into scratch space and then read from there by range.

A thread that needs a chunk decodes it. If another thread is at it already, it decodes other chunks of
that array meanwhile. Two background threads decode the arrays that are expected next. An array's space
is freed once all of it has been read, or once two other arrays have been read from since.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from embedckpt.common.dtypes import Array, numpy_dtype
from embedckpt.common.errors import EmbedckptError, StorageError
from embedckpt.common.interrupts import is_interrupted
from embedckpt.formats.extents import Extent, ExtentReader, Tiling, box_size
from embedckpt.formats.orbax.chunks import Chunk, StoredArray, locate
from embedckpt.formats.orbax.decoding import decode
from embedckpt.storage.files import Readable
from embedckpt.storage.scratch import Scratch

#: How many arrays are in scratch space at once: two that are being read, and one ahead.
MOST_ARRAYS = 3
_BACKGROUND_THREADS = 2
_SECONDS_BETWEEN_LOOKS = 0.1  # for an interrupt, while another thread decodes


def laid_out(array: StoredArray, chunks: Iterable[Chunk], file: Readable) -> dict[Extent[Readable], Chunk]:
    """Where decoded chunks lie when they follow one another in a file."""
    itemsize, offset, extents = numpy_dtype(array.tensor.dtype).itemsize, 0, {}
    for chunk in chunks:
        size = box_size(chunk.box) * itemsize
        extents[Extent(array.tensor.key, chunk.box, file, offset, size)] = chunk
        offset += size
    return extents


class _Copy:
    """One array in scratch space, and how far its decoding has come."""

    def __init__(self, array: StoredArray, scratch: Scratch) -> None:
        chunks = locate(array)
        self.array = array
        self.file = scratch.file(str(array.database.folder))
        self.unclaimed = laid_out(array, chunks, self.file)
        self.tiling = Tiling(array.tensor, self.unclaimed)
        self.outcomes: dict[Extent[Readable], BaseException | None] = {}
        self.undecoded = len(chunks)
        self.unread = array.tensor.size
        self.readers = 0
        self.decoders = 0
        self.is_dropped = False


@dataclass(frozen=True, slots=True)
class _Claim:
    copy: _Copy
    extent: Extent[Readable]
    chunk: Chunk


class DecodedArrays:
    """Thread-safe. One condition guards all state; decoding and reading happen outside it."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._extents = ExtentReader(None)
        self._changed = threading.Condition()
        self._in_use: dict[str, _Copy] = {}  # the least recently read comes first
        self._ahead: dict[str, _Copy] = {}
        self._dropped: list[_Copy] = []  # their files are yet to be closed
        self._upcoming: deque[StoredArray] = deque()
        self._order: dict[str, int] = {}  # of the expected arrays that have not been read from
        self._evicted: dict[str, int] = {}  # how much of each was still unread
        self._most_in_use = MOST_ARRAYS - 1
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    def expect(self, arrays: Sequence[StoredArray]) -> None:
        with self._changed:
            self._upcoming = deque(array for array in arrays if array.tensor.key not in self._in_use)
            self._order = {array.tensor.key: index for index, array in enumerate(self._upcoming)}
            self._look_ahead()
            while self._upcoming and len(self._threads) < _BACKGROUND_THREADS:
                thread = threading.Thread(target=self._work_ahead, name="embedckpt-orbax", daemon=True)
                thread.start()
                self._threads.append(thread)
        self._close_dropped()

    def read(self, array: StoredArray, start: int, out: Array) -> None:
        with self._changed:
            copy = self._begin(array)
        try:
            if copy.undecoded:
                self._require(copy, start, out)
            self._extents.read(copy.tiling, start, out)
        finally:
            with self._changed:
                copy.readers -= 1
                copy.unread -= out.size
                if copy.unread <= 0 and not copy.readers and not copy.is_dropped:
                    self._drop(self._in_use.pop(array.tensor.key))
                    self._look_ahead()
            self._close_dropped()

    def close(self) -> None:
        """Stop within a moment. Reads that other threads have under way fail."""
        with self._changed:
            self._is_closed = True
            self._upcoming.clear()
            for copies in (self._in_use, self._ahead):
                while copies:
                    self._drop(copies.popitem()[1])
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        self._close_dropped()

    def _begin(self, array: StoredArray) -> _Copy:
        if self._is_closed:
            raise _stopped(array)
        key = array.tensor.key
        known = self._in_use.pop(key, None)
        copy = self._in_use[key] = known or self._ahead.pop(key, None) or _Copy(array, self._scratch)
        copy.readers += 1
        if not known:
            self._make_room(key)
        return copy

    def _make_room(self, newcomer: str) -> None:
        if newcomer in self._evicted:  # the caller takes turns among more arrays: do not decode them again and again
            self._in_use[newcomer].unread = self._evicted.pop(newcomer)
            self._most_in_use += 1
        for key in list(self._in_use)[: -self._most_in_use]:
            if not self._in_use[key].readers:
                self._evicted[key] = self._in_use[key].unread
                self._drop(self._in_use.pop(key))
        position = self._order.pop(newcomer, 0)
        while self._upcoming and self._order.get(self._upcoming[0].tensor.key, -2) < position - 1:
            self._order.pop(self._upcoming.popleft().tensor.key, None)  # read already, or passed over
        self._look_ahead()

    def _look_ahead(self) -> None:
        unread = (array for array in self._upcoming if array.tensor.key in self._order)
        room = max(self._most_in_use + 1 - len(self._in_use), 0)
        wanted = {array.tensor.key: array for array in islice(unread, room)}
        for key in self._ahead.keys() - wanted.keys():
            self._drop(self._ahead.pop(key))
        for key, array in wanted.items():
            if key not in self._ahead:
                with suppress(EmbedckptError, OSError):  # whoever reads the array meets this again
                    self._ahead[key] = _Copy(array, self._scratch)
        self._changed.notify_all()

    def _drop(self, copy: _Copy) -> None:
        copy.is_dropped = True
        self._dropped.append(copy)

    def _close_dropped(self) -> None:
        if not self._dropped:
            return
        with self._changed:
            idle = [copy for copy in self._dropped if not copy.readers and not copy.decoders]
            self._dropped = [copy for copy in self._dropped if copy not in idle]
        for copy in idle:
            copy.file.close()

    def _require(self, copy: _Copy, start: int, window: Array) -> None:
        for extent, _, _ in copy.tiling.pieces(start, window):
            if extent not in copy.outcomes:
                self._wait_for(copy, extent)
            if error := copy.outcomes[extent]:
                raise error

    def _wait_for(self, copy: _Copy, extent: Extent[Readable]) -> None:
        while True:
            with self._changed:
                if extent in copy.outcomes:
                    return
                if copy.is_dropped or is_interrupted():
                    raise _stopped(copy.array)
                if not copy.unclaimed:
                    self._changed.wait(_SECONDS_BETWEEN_LOOKS)
                    continue
                claim = _claim(copy, extent if extent in copy.unclaimed else None)
            self._decode(claim)

    def _work_ahead(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._next_to_decode())
                if (copy := self._next_to_decode()) is None:
                    return
                claim = _claim(copy, None)
            self._decode(claim)

    def _next_to_decode(self) -> _Copy | None:
        return next((copy for copy in (*self._in_use.values(), *self._ahead.values()) if copy.unclaimed), None)

    def _decode(self, claim: _Claim) -> None:
        copy, offset = claim.copy, claim.extent.offset
        outcome: BaseException | None = _stopped(copy.array)
        try:
            for block in decode(copy.array, claim.chunk):
                if copy.is_dropped or is_interrupted():
                    return
                copy.file.write_at(offset, block)
                offset += block.size
            outcome = None
        except Exception as error:  # raised in the threads that read this chunk
            outcome = error
        finally:
            with self._changed:
                copy.outcomes[claim.extent] = outcome
                copy.undecoded -= outcome is None
                copy.decoders -= 1
                self._changed.notify_all()
            self._close_dropped()


def _claim(copy: _Copy, extent: Extent[Readable] | None) -> _Claim:
    """Take on one chunk: the one named, or else the first that nobody has."""
    extent = extent or next(iter(copy.unclaimed))
    copy.decoders += 1
    return _Claim(copy, extent, copy.unclaimed.pop(extent))


def _stopped(array: StoredArray) -> StorageError:
    return StorageError("reading was stopped", file=array.database.folder, tensor=array.tensor.key)
