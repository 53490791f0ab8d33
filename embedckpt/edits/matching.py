"""Finding each new token among the old ones, exactly, with array operations.

Tokens are sorted by a 64-bit hash, and those with equal hashes are compared byte for byte. If two different
tokens ever share a hash, matching starts again with another hash function, so the result depends on none.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, quoted
from embedckpt.common.ranges import as_slice, split
from embedckpt.common.sizes import MIB
from embedckpt.edits.new_rows import splitmix
from embedckpt.edits.vocabulary import WORD, Tokens, Vocabulary

#: A token's start, hash and sorted position, the 64-bit position that sorting returns, and the result.
_BYTES_PER_TOKEN = 28
_WORKING_BYTES = 8 * MIB
_BATCH = 1 << 15
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(WORD + 1)], np.uint64)


class _Collision(Exception):
    pass


def memory_to_match(old: Vocabulary, new: Vocabulary) -> int:
    return sum(each.nbytes + each.count * _BYTES_PER_TOKEN for each in (old, new)) + _WORKING_BYTES


def match_tokens(old: Tokens, new: Tokens, out: Array) -> None:
    """Fill `out` with each new token's number among the old ones, or -1. A duplicate in either is refused."""
    for seed in itertools.count():
        with suppress(_Collision):
            _match(old, new, seed, out)
            return


def _match(old: Tokens, new: Tokens, seed: int, out: Array) -> None:
    old_hashes, old_order = _sorted_by_hash(old, seed)
    new_hashes, new_order = _sorted_by_hash(new, seed)
    for batch in _batches(len(new)):
        at = np.searchsorted(old_hashes, new_hashes[batch]).clip(max=len(old) - 1)
        out[new_order[batch]] = np.where(old_hashes[at] == new_hashes[batch], old_order[at], -1)
    for batch in _batches(len(new)):
        found = np.flatnonzero(out[batch] >= 0) + batch.start
        _require_equal(new, found, old, out[found])


def _sorted_by_hash(tokens: Tokens, seed: int) -> tuple[Array, Array]:
    """The hashes in ascending order, and the token that has each."""
    hashes = np.empty(len(tokens), np.uint64)
    for batch in _batches(len(tokens)):
        hashes[batch] = _hashes(tokens, np.arange(batch.start, batch.stop), seed)
    order = hashes.argsort().astype(np.int32)
    hashes.sort()
    repeats = hashes[1:] == hashes[:-1]
    if repeats.any():
        raise _duplicate(tokens, hashes, order, repeats)
    return hashes, order


def _duplicate(tokens: Tokens, hashes: Array, order: Array, repeats: Array) -> RequestError:
    """The error for the earliest token that comes again."""
    for batch in _batches(len(repeats)):
        at = np.flatnonzero(repeats[batch]) + batch.start
        _require_equal(tokens, order[at], tokens, order[at + 1])
    earliest = min(each.min(where=repeats, initial=len(tokens)) for each in (order[1:], order[:-1]))
    first, second = np.partition(order[hashes == hashes[order == earliest]], 1)[:2].tolist()
    return RequestError(
        f"line {second + 1}: token {quoted(tokens[first][:80])} is already on line {first + 1}",
        file=tokens.file,
        found=f"{np.count_nonzero(repeats):,} of {len(tokens):,} lines repeat an earlier one",
        remedy="a token can have only one row: remove the repeats, or give them other names",
    )


def _batches(count: int) -> Iterator[slice]:
    return map(as_slice, split(range(count), _BATCH))


def _spans(tokens: Tokens, numbers: Array) -> tuple[Array, Array]:
    starts = tokens.starts[numbers].astype(np.int64)
    return starts, tokens.starts[numbers + 1] - starts - 1


def _words(tokens: Tokens, starts: Array, sizes: Array) -> Iterator[tuple[Array, Array]]:
    """For every eight bytes of the longest token: the tokens that reach so far, and those bytes of each."""
    words: Array = np.ndarray(len(tokens.text) - WORD + 1, "<u8", tokens.text, strides=(1,))
    which = np.arange(len(starts))
    while len(which):
        yield which, words[starts] & _MASKS[np.minimum(sizes, WORD)]
        longer = np.flatnonzero(sizes > WORD)
        which, starts, sizes = which[longer], starts[longer] + WORD, sizes[longer] - WORD


def _hashes(tokens: Tokens, numbers: Array, seed: int) -> Array:
    starts, sizes = _spans(tokens, numbers)
    hashes = splitmix(np.array([seed], np.uint64), sizes)
    for which, words in _words(tokens, starts, sizes):
        hashes[which] = splitmix(hashes[which], words)
    return hashes


def _require_equal(first: Tokens, these: Array, second: Tokens, those: Array) -> None:
    (starts, sizes), (other_starts, other_sizes) = _spans(first, these), _spans(second, those)
    pairs = zip(_words(first, starts, sizes), _words(second, other_starts, sizes), strict=True)
    if not np.array_equal(sizes, other_sizes) or not all(np.array_equal(a, b) for (_, a), (_, b) in pairs):
        raise _Collision
