"""A resize or a remap: which row of the source each id of the edited table gets."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from embedckpt.common.dtypes import Array, as_bytes
from embedckpt.common.errors import RequestError
from embedckpt.edits.edit import Edit, Vocabularies
from embedckpt.edits.matching import match_tokens, memory_to_match
from embedckpt.edits.vocabulary import Vocabulary

#: The most rows of a table that is remapped, before or after.
MAX_REMAPPED_ROWS = (1 << 31) - 2

#: Called with the bytes that a step is about to hold. It raises if they are too many.
Afford = Callable[[int], object]


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    old: int
    new: int
    kept: int
    #: The old id of each new id, or -1. None if the first `kept` ids keep their rows, and the rest are new.
    old_ids: Array | None = None

    @property
    def added(self) -> int:
        return self.new - self.kept

    @property
    def are_changed(self) -> bool:
        return self.old != self.new or self.kept != self.new or self.old_ids is not None

    def digest(self) -> str:
        order = "" if self.old_ids is None else hashlib.sha256(as_bytes(self.old_ids).data).hexdigest()
        return f"{self.new} {self.kept} {order}"


def rows_for(edit: Edit, old: int, afford: Afford) -> Rows:
    if edit.vocabularies:
        rows = _remapped(edit.vocabularies, old, edit.rows, afford)
    else:
        new = edit.rows or old
        if new < old and not edit.truncate:
            raise RequestError(
                f"{old - new:,} trained rows would be lost",
                expected=f"at least {old:,} rows",
                found=f"{new:,}",
                remedy="add truncate = true if that is meant",
            )
        rows = Rows(old, new, min(old, new))
    if rows.added and edit.new_rows is None:
        raise RequestError(
            f"nothing says what the {rows.added:,} new rows start as",
            remedy='add new_rows = "zeros", "mean", or "normal" with stddev and seed',
        )
    return rows


def _remapped(files: Vocabularies, old_rows: int, stated_rows: int | None, afford: Afford) -> Rows:
    old, new = (Vocabulary(file, files.whitespace) for file in (files.old, files.new))
    before, after = files.oov_before, files.oov_after
    new_rows = before + new.count + after
    if max(old.count, old_rows, new_rows) > MAX_REMAPPED_ROWS:
        raise RequestError("there are too many rows to remap", expected=f"at most {MAX_REMAPPED_ROWS:,}")
    afford(memory_to_match(old, new) + 4 * min(before + after, old_rows))
    if before + after >= old_rows:
        raise _misfit(old, files, old_rows)
    old_ids = np.empty(new_rows, np.int32)
    tokens = old_ids[before : new_rows - after]
    match_tokens(old.load(), new.load(), tokens)  # first, since a repeated line is the better account of a misfit
    for vocabulary, rows in ((old, old_rows), (new, stated_rows or new_rows)):
        if before + vocabulary.count + after != rows:
            raise _misfit(vocabulary, files, rows)
    np.add(tokens, before, out=tokens, where=tokens >= 0)
    old_ids[:before], old_ids[new_rows - after :] = np.arange(before), np.arange(old_rows - after, old_rows)
    kept = int(np.count_nonzero(old_ids >= 0))
    is_resize = np.array_equal(old_ids[:kept], np.arange(kept, dtype=np.int32))
    return Rows(old_rows, new_rows, kept, None if is_resize else old_ids)


def _misfit(vocabulary: Vocabulary, files: Vocabularies, rows: int) -> RequestError:
    total = files.oov_before + vocabulary.count + files.oov_after
    return RequestError(
        f"vocabulary {vocabulary.file} does not fit the table",
        expected=f"{rows:,} rows",
        found=f"{total:,}: {vocabulary.count:,} tokens, with {files.oov_before:,} rows before "
        f"and {files.oov_after:,} after",
        remedy="use the table's own vocabulary, and declare rows that have no token with oov_before and oov_after",
    )
