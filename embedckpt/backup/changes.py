"""Finding the rows that changed, by comparing their bytes with those of an earlier snapshot."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np

from embedckpt.backup.chains import ID_BYTES, Chain, RowReader, patch_size
from embedckpt.backup.records import Piece
from embedckpt.backup.spans import Spans
from embedckpt.backup.windows import window_of
from embedckpt.common.buffers import borrow
from embedckpt.common.dtypes import Array, as_bytes, numpy_dtype
from embedckpt.common.errors import DamagedDataError
from embedckpt.common.ranges import as_slice, split
from embedckpt.common.sizes import MIB
from embedckpt.storage.scratch import ScratchFile
from embedckpt.store.ids import Ids


def differing_rows(new: Array, old: Array) -> Ids:
    """The positions of the rows in which any bit differs.

    >>> differing_rows(np.array([[0.0], [1.0], [np.nan]]), np.array([[-0.0], [1.0], [np.nan]]))
    array([0])
    """
    a, b = _as_words(new), _as_words(old)
    differs = np.zeros(len(a), bool)
    for tile in map(as_slice, split(range(len(a)), max(MIB // a[0].nbytes, 1))):
        unequal = _as_words(a[tile] != b[tile])
        differs[tile][np.flatnonzero(unequal != 0) // unequal.shape[1]] = True
    return np.flatnonzero(differs)


def _as_words(matrix: Array) -> Array:
    """The same rows as the widest integers that they divide into."""
    data = as_bytes(matrix).reshape(len(matrix), -1)
    return data.view(f"u{min(data.shape[1] & -data.shape[1], 8)}")


class Spool:
    """Changed rows wait in a scratch file until their number is known, so that any number fits in memory."""

    def __init__(self, file: ScratchFile) -> None:
        self.file = file
        self._size = 0
        self._lock = threading.Lock()

    def append(self, values: Array) -> int:
        with self._lock:
            offset, self._size = self._size, self._size + values.nbytes
        self.file.write_at(offset, as_bytes(values))
        return offset


class Comparison:
    """One piece of a source against its `earlier` chain. Without a `spool`, changed rows are only counted."""

    def __init__(self, piece: Piece, read: RowReader, earlier: Chain | None, spool: Spool | None) -> None:
        self.piece = piece
        #: What the piece can be a patch on. None once it is known that it has to be stored whole.
        self.earlier = earlier
        #: Whether it is padding of the usual value only.
        self.is_usual = piece.fill is not None
        self.damage: DamagedDataError | None = None
        self.changed = 0
        self._read = read
        self._spool = spool
        self._lock = threading.Lock()
        self._runs: list[tuple[int, int, int, int]] = []  # first row, count, offset of the ids, offset of the rows

    @property
    def is_open(self) -> bool:
        """Whether reading more of the piece can still spare storing it whole."""
        return self.is_usual or self.earlier is not None

    def compare(self, rows: range) -> None:
        if not self.is_open:
            return
        piece = self.piece
        new = window_of(piece, self._read, rows)
        if self.is_usual and len(differing_rows(new, window_of(piece, Chain(piece, ()).read, rows, "earlier"))):
            self.is_usual = False
        if not (earlier := self.earlier):
            return
        known = range(rows.start, min(rows.stop, earlier.piece.rows))
        old = borrow("earlier", new.shape, new.dtype)
        try:
            earlier.read(known, old[: len(known)])
        except DamagedDataError as error:
            self.earlier, self.damage = None, error
            return
        which = np.arange(len(known), len(rows))  # the rows that it has grown by
        if known:
            which = np.concatenate([differing_rows(new[: len(known)], old[: len(known)]), which])
        with self._lock:
            self.changed += len(which)
        if 2 * patch_size(piece, self.changed) > piece.nbytes:
            self.earlier = None
        elif self._spool and len(which):
            values = np.take(new, which, axis=0, out=old[: len(which)], mode="clip")
            offsets = self._spool.append(which + rows.start), self._spool.append(values)
            self._runs.append((rows.start, len(which), *offsets))

    def changed_rows(self, most: int) -> Iterator[tuple[int, Ids, Array]]:
        """The spooled rows by ascending id, `most` at a time: (position of the first, ids, rows)."""
        assert self._spool
        piece, runs = self.piece, sorted(self._runs)
        ids = _Joined(self._spool, [(offset, count * ID_BYTES) for _, count, offset, _ in runs])
        values = _Joined(self._spool, [(offset, count * piece.row_bytes) for _, count, _, offset in runs])
        for some in split(range(self.changed), most):
            some_ids = np.empty(len(some), np.int64)
            some_values = borrow("window", (len(some), piece.dim), numpy_dtype(piece.dtype))
            ids.read(some.start * ID_BYTES, some_ids)
            values.read(some.start * piece.row_bytes, some_values)
            yield some.start, some_ids, some_values


class _Joined:
    def __init__(self, spool: Spool, places: list[tuple[int, int]]) -> None:
        self._file = spool.file
        self._spans = Spans(range(offset, offset + size) for offset, size in places)

    def read(self, start: int, out: Array) -> None:
        for span, where in self._spans.at(range(start, start + out.nbytes)):
            self._file.read_into(span.start, as_bytes(out)[where])
