"""A check of the heaps that hold variable-length strings: the HDF5 library loops for ever on a damaged one."""

from __future__ import annotations

from typing import Any

from embedckpt.common.ranges import round_up
from embedckpt.formats.base import MAX_HEADER_SIZE
from embedckpt.formats.single_file.streams import Stream, read_bytes

_SIGNATURE = b"GCOL\x01"
_ALIGNMENT = 8
_SIZE_AT = 8  # in the header of a heap, and in that of each object in it


class HeapCheckingStream(Stream):
    #: How many bytes the file spends on a length. Set it only while metadata is read: values may look like a heap.
    length_size: int | None = None

    def readinto(self, buffer: Any) -> int:
        offset = self.tell()
        count = super().readinto(buffer)
        if self.length_size and bytes(memoryview(buffer)[: len(_SIGNATURE)]) == _SIGNATURE:
            self._check(offset, self.length_size)
        return count

    def _check(self, offset: int, length_size: int) -> None:
        size = int.from_bytes(read_bytes(self.file, offset + _SIZE_AT, length_size), "little")
        heap = read_bytes(self.file, offset, min(size, MAX_HEADER_SIZE))
        position = header_size = round_up(_SIZE_AT + length_size, _ALIGNMENT)
        while position + header_size <= len(heap):
            step = int.from_bytes(heap[position + _SIZE_AT : position + _SIZE_AT + length_size], "little")
            is_free_space = heap[position : position + 2] == b"\0\0"  # whose size counts its header
            step = step if is_free_space else header_size + round_up(step, _ALIGNMENT)
            if not step:
                break
            position += step
        if len(heap) < size or not 0 <= size - position < header_size:
            raise ValueError(f"a heap of strings at offset {offset:,} whose sizes do not add up")
