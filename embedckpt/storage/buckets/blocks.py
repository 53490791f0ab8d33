"""A cache of the small blocks that are read, often more than once, while a source is recognised and opened."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

from embedckpt.common.ranges import ceil_div
from embedckpt.common.sizes import KIB, MIB
from embedckpt.storage.concurrent import concurrently
from embedckpt.storage.files import InputFile

_LARGEST_READ = 256 * KIB
_BLOCK = 4 * KIB
_READ_WHOLE = 64 * KIB
_MOST_BLOCKS = 16 * MIB // _BLOCK


class Blocks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[tuple[str, str, int], bytes] = {}  # the oldest first

    def read_into(self, file: InputFile, offset: int, out: memoryview) -> None:
        if len(out) > _LARGEST_READ:
            file.fetch(offset, out)
            return
        numbers = _covering(file, offset, len(out))
        blocks = [self._blocks.get(_name(file, number)) for number in numbers]
        if missing := [at for at, block in enumerate(blocks) if block is None]:
            gap = slice(missing[0], missing[-1] + 1)
            blocks[gap] = self._fetch(file, numbers[gap])
        start = offset - numbers.start * _BLOCK
        out[:] = b"".join(filter(None, blocks))[start : start + len(out)]

    def prefetch(self, ranges: Iterable[tuple[InputFile, int, int]]) -> None:
        wanted: dict[tuple[str, str, int], InputFile] = {}
        for file, offset, size in ranges:
            if file.is_remote and len(wanted) < _MOST_BLOCKS // 2:
                names = (_name(file, number) for number in _covering(file, offset, min(size, _LARGEST_READ)))
                wanted.update((name, file) for name in names if name not in self._blocks)
        concurrently(lambda run: self._fetch(*run), _runs(wanted))

    def _fetch(self, file: InputFile, numbers: range) -> list[bytes]:
        data = memoryview(bytearray(min(numbers.stop * _BLOCK, file.size) - numbers.start * _BLOCK))
        file.fetch(numbers.start * _BLOCK, data)
        blocks = [bytes(data[at : at + _BLOCK]) for at in range(0, len(data), _BLOCK)]
        with self._lock:
            self._blocks.update((_name(file, number), block) for number, block in zip(numbers, blocks, strict=True))
            while len(self._blocks) > _MOST_BLOCKS:
                del self._blocks[next(iter(self._blocks))]
        return blocks


def _name(file: InputFile, number: int) -> tuple[str, str, int]:
    return file.location.path, file.stamp, number


def _covering(file: InputFile, offset: int, size: int) -> range:
    if file.size <= _READ_WHOLE:
        offset, size = 0, file.size
    return range(max(offset, 0) // _BLOCK, ceil_div(min(offset + size, file.size), _BLOCK))


def _runs(wanted: dict[tuple[str, str, int], InputFile]) -> Iterator[tuple[InputFile, range]]:
    for (path, stamp, first), file in wanted.items():
        if (path, stamp, first - 1) not in wanted:
            stop = first + 1
            while (path, stamp, stop) in wanted:
                stop += 1
            yield file, range(first, stop)
