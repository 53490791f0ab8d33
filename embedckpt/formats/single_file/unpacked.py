"""Tensors that cannot be read by range where they are: each is unpacked once into a scratch file."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from embedckpt.common.dtypes import Array, as_bytes
from embedckpt.formats.base import Box, Tensor
from embedckpt.formats.extents import Extent, ExtentReader, Tiling
from embedckpt.storage.files import Readable
from embedckpt.storage.scratch import Scratch, ScratchFile

_KEPT = 4


def space_needed(sizes: Iterable[int]) -> int:
    """The most scratch space that reading tensors of these sizes in turn takes."""
    return sum(heapq.nlargest(_KEPT, sizes))


def write_blocks(
    tensor: Tensor, block: Sequence[int], fetch: Callable[[Box], Array], into: ScratchFile
) -> Tiling[Readable]:
    """Copy a tensor block by block, in blocks of the shape that suits its source."""
    axes = [[(at, min(at + n, end)) for at in range(0, end, n)] for end, n in zip(tensor.shape, block, strict=True)]
    extents: list[Extent[Readable]] = []
    offset = 0
    for box in itertools.product(*axes):
        values = fetch(box)
        data = as_bytes(np.ascontiguousarray(values, values.dtype.newbyteorder("<")))
        into.write_at(offset, data)
        extents.append(Extent(tensor.key, box, into, offset, data.size))
        offset += data.size
    return Tiling(tensor, extents)


@dataclass(slots=True)
class _Entry:
    file: ScratchFile
    unread: int
    readers: int = 0
    tiling: Tiling[Readable] | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Unpacked:
    """Keeps the last few unpacked tensors, and more only for a caller that really alternates between more."""

    def __init__(self, scratch: Scratch, label: str) -> None:
        self._scratch = scratch
        self._label = label
        self._reader = ExtentReader(None)
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}  # the least recently used first
        self._dropped_early: set[str] = set()
        self._room = _KEPT

    def read(self, tensor: Tensor, unpack: Callable[[ScratchFile], Tiling[Readable]], start: int, out: Array) -> None:
        entry = self._enter(tensor)
        try:
            with entry.lock:
                entry.tiling = entry.tiling or unpack(entry.file)
            self._reader.read(entry.tiling, start, out)
        finally:
            with self._lock:
                entry.readers -= 1
                entry.unread -= out.size

    def _enter(self, tensor: Tensor) -> _Entry:
        with self._lock:
            entry = self._entries.pop(tensor.key, None)
            if entry is None:
                self._room += tensor.key in self._dropped_early
                self._dropped_early.discard(tensor.key)
                self._make_room()
                entry = _Entry(self._scratch.file(self._label), tensor.size)
            self._entries[tensor.key] = entry
            entry.readers += 1
            return entry

    def _make_room(self) -> None:
        idle = [key for key, entry in self._entries.items() if not entry.readers]
        idle.sort(key=lambda key: self._entries[key].unread > 0)
        for key in idle[: max(len(self._entries) + 1 - self._room, 0)]:
            entry = self._entries.pop(key)
            entry.file.close()
            if entry.unread > 0:
                self._dropped_early.add(key)

    def close(self) -> None:
        with self._lock:
            while self._entries:
                self._entries.popitem()[1].file.close()
