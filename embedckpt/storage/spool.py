"""Scratch space in which pieces of objects are put together."""

from __future__ import annotations

import threading
from collections import defaultdict
from dataclasses import dataclass

from embedckpt.storage.files import Bytes
from embedckpt.storage.scratch import Scratch, ScratchFile


@dataclass(slots=True)
class Slot:
    offset: int
    size: int
    unwritten: int


class Spool:
    """One scratch file, so that any number of pieces can be open. Their space is used again. Thread-safe."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._file: ScratchFile | None = None
        self._lock = threading.Lock()
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0

    def take(self, size: int) -> Slot:
        with self._lock:
            self._file = self._file or self._scratch.file("an output")
            if not (free := self._free[_room(size)]):
                free.append(self._end)
                self._end += _room(size)
            return Slot(free.pop(), size, size)

    def write(self, slot: Slot, offset: int, data: Bytes) -> bool:
        """Whether that made the piece complete."""
        assert self._file
        self._file.write_at(slot.offset + offset, data)
        with self._lock:
            slot.unwritten -= len(data)
            return not slot.unwritten

    def give_back(self, slot: Slot) -> bytes:
        """The bytes of a complete piece."""
        assert self._file
        data = self._file.read(slot.offset, slot.size)
        with self._lock:
            self._free[_room(slot.size)].append(slot.offset)
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._end = None, 0
        self._free.clear()


def _room(size: int) -> int:
    """A power of two. What a piece leaves of it is a hole in the file."""
    return 1 << max(size - 1, 1).bit_length()
