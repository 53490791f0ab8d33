"""Ranges that are kept joined, with nothing between them: a stack's padding rows, or a file without its tensors."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate


class Spans:
    """Ranges that do not overlap, numbered through. `within` needs them in ascending order.

    >>> spans = Spans([range(2, 4), range(10, 13)])
    >>> list(spans.at(range(1, 4)))
    [(range(3, 4), slice(0, 1, None)), (range(10, 12), slice(1, 3, None))]
    >>> list(spans.within(range(3, 11)))
    [(range(3, 4), range(1, 2)), (range(10, 11), range(2, 3))]
    """

    def __init__(self, spans: Iterable[range]) -> None:
        self._spans = [span for span in spans if span]
        self._firsts = list(accumulate(map(len, self._spans), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    def at(self, numbers: range) -> Iterator[tuple[range, slice]]:
        """The ranges that have these numbers, each with its place among them."""
        for position in range(bisect_right(self._firsts, numbers.start) - 1, len(self._spans)):
            first = self._firsts[position]
            if first >= numbers.stop:
                return
            start, stop = max(numbers.start, first), min(numbers.stop, self._firsts[position + 1])
            yield (
                self._spans[position][start - first : stop - first],
                slice(start - numbers.start, stop - numbers.start),
            )

    def within(self, outer: range) -> Iterator[tuple[range, range]]:
        """The parts of the ranges that lie in `outer`, each with its numbers."""
        for position in range(bisect_right(self._spans, outer.start, key=lambda span: span.stop), len(self._spans)):
            span = self._spans[position]
            if span.start >= outer.stop:
                return
            part = range(max(span.start, outer.start), min(span.stop, outer.stop))
            first = self._firsts[position] + part.start - span.start
            yield part, range(first, first + len(part))


def outside(size: int, holes: Iterable[range]) -> Spans:
    """What is left of 0 to `size` without the holes."""
    ordered = sorted(holes, key=lambda hole: hole.start)
    return Spans(map(range, [0, *(hole.stop for hole in ordered)], [*(hole.start for hole in ordered), size]))
