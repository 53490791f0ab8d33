"""The rules of TensorFlow's conditional accumulators, as values that a caller stores where it likes.

`Tally` decides which gradients count and when they can be taken. The sums are apart from it and work row by row,
so a table of any size can be handled a window at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, quoted, suggestion
from embedckpt.optimizers.checks import require_finite, wrong_shape
from embedckpt.optimizers.gradients import RowGradients

REDUCTIONS = ("mean", "sum")


@dataclass(frozen=True, slots=True)
class Tally:
    """
    >>> Tally().applied(0).applied(5).taken()
    Tally(global_step=1, count=0)
    """

    global_step: int = 0
    #: The gradients held: one for each that was applied, however many rows it had.
    count: int = 0

    def is_stale(self, local_step: int) -> bool:
        """Whether a gradient computed at `local_step` is left out. One from this step or any later is added."""
        return local_step < self.global_step

    def applied(self, local_step: int) -> Tally:
        return self if self.is_stale(local_step) else replace(self, count=self.count + 1)

    def at_step(self, global_step: int) -> Tally:
        """The step may go down as well as up. What is held stays."""
        return replace(self, global_step=global_step)

    def can_take(self, num_required: int) -> bool:
        if num_required < 1:
            raise RequestError("impossible number of required gradients", expected="1 or more", found=str(num_required))
        return self.count >= num_required

    def taken(self) -> Tally:
        """A take gives everything held, not just the number required, and makes this step's gradients stale."""
        return Tally(self.global_step + 1)


def add_dense(held: Array | None, gradient: Array, first_row: int = 0) -> Array:
    """The sum so far, or None, plus a gradient: both the same window of a table, from `first_row` on."""
    if held is not None and held.shape != gradient.shape:
        raise wrong_shape("gradient", gradient, f"{list(held.shape)}, as what is held")
    dim = gradient.shape[1]
    require_finite("gradient", gradient, lambda i: f"gradient[{first_row + i // dim}, {i % dim}]")
    if held is None:
        return gradient.copy()
    with np.errstate(over="ignore"):
        total: Array = np.add(held, gradient, dtype=held.dtype)
    _require_finite_sum(total, range(first_row, first_row + len(total)))
    return total


def check_reduction(reduction: str) -> None:
    if reduction not in REDUCTIONS:
        raise RequestError(f"unknown reduction {quoted(reduction)}", remedy=suggestion(reduction.lower(), REDUCTIONS))


def reduced(sums: Array, counts: int | Array, reduction: str) -> Array:
    """What a take gives for a window of sums. A dense mean has one count, and a sparse mean has one for each row."""
    check_reduction(reduction)
    return sums if reduction == "sum" else sums / np.asarray(counts, sums.dtype).reshape(-1, 1)


@dataclass(frozen=True, slots=True, eq=False)
class RowSums:
    """Sparse gradients added up, as in SparseConditionalAccumulator.

    A mean divides each row by the number of gradients that had it, even as zeros, and not by `Tally.count`. A dense
    gradient is one that has every row, so the dense rule is a special case and the two kinds can be mixed.
    """

    #: Ascending and distinct.
    rows: NDArray[np.int64]
    sums: Array
    counts: NDArray[np.int64]

    @staticmethod
    def of(gradient: RowGradients, window: slice | None = None) -> RowSums:
        """One gradient, or a window of its rows. An id that it repeats is summed, and counts once."""
        rows, sums = gradient.rows[window or slice(None)], gradient.sums(window)
        _require_finite_sum(sums, rows)
        return RowSums(rows, sums, np.ones(len(rows), np.int64))

    def between(self, start: int, stop: int) -> RowSums:
        """The part with start <= id < stop."""
        window = slice(*np.searchsorted(self.rows, (start, stop)))
        return RowSums(self.rows[window], self.sums[window], self.counts[window])

    def plus(self, other: RowSums) -> RowSums:
        """Both together, in the type of this one's sums."""
        dim = self.sums.shape[1]
        if other.sums.shape[1] != dim:
            raise wrong_shape("gradients", other.sums, f"[rows, {dim}], as what is held")
        rows = np.union1d(self.rows, other.rows)
        sums, counts = np.zeros((len(rows), dim), self.sums.dtype), np.zeros(len(rows), np.int64)
        for part in (self, other):
            at = np.searchsorted(rows, part.rows)
            with np.errstate(over="ignore"):
                sums[at] += part.sums
            counts[at] += part.counts
        _require_finite_sum(sums, rows)
        return RowSums(rows, sums, counts)

    def reduced(self, reduction: str) -> Array:
        return reduced(self.sums, self.counts, reduction)


def _require_finite_sum(sums: Array, rows: Array | range) -> None:
    dim = sums.shape[1]
    require_finite(
        "gradients",
        sums,
        lambda i: f"the sum of the gradients at row {rows[i // dim]}, column {i % dim}",
        remedy="take what is held first, or scale the gradients down; nothing was added",
    )
