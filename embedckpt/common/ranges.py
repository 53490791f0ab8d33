"""Arithmetic on ascending ranges of ids. A shard of any placement is such a range."""

from __future__ import annotations

import math
from collections.abc import Iterator


def ceil_div(n: int, k: int) -> int:
    return -(-n // k)


def round_up(n: int, k: int) -> int:
    return ceil_div(n, k) * k


def intersect(a: range, b: range) -> range:
    """The ids that are in both.

    >>> list(intersect(range(1, 30, 4), range(0, 30, 3)))
    [9, 21]
    """
    common = math.gcd(a.step, b.step)
    if not a or not b or (b.start - a.start) % common:
        return range(0)
    step = a.step // common * b.step
    period = b.step // common
    meeting = a.start + (b.start - a.start) // common * pow(a.step // common, -1, period) % period * a.step
    low = max(a.start, b.start)
    return range(low + (meeting - low) % step, min(a.stop, b.stop), step)


def positions(part: range, whole: range) -> range:
    """Where the ids of `part`, which all are in `whole`, sit in `whole`.

    >>> list(positions(range(9, 30, 12), range(1, 30, 4)))
    [2, 5]
    """
    if not part:
        return range(0)
    step = part.step // whole.step if len(part) > 1 else 1
    return range(whole.index(part[0]), whole.index(part[-1]) + 1, step)


def as_slice(ids: range) -> slice:
    return slice(ids.start, ids.stop, ids.step)


def split(ids: range, most: int) -> Iterator[range]:
    """Consecutive pieces of at most `most` ids."""
    for start in range(0, len(ids), most):
        yield ids[start : start + most]
