"""A plan: which rows move, in which windows. A pure, picklable value, made from metadata alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from embedckpt.common.ranges import as_slice, ceil_div, split
from embedckpt.common.sizes import MIB
from embedckpt.conventions.catalog import Part, Source, interleaving
from embedckpt.store.grid import FILE_SIZE, Grid
from embedckpt.transfer.budget import BASELINE, Budget, too_little_memory


@dataclass(frozen=True, slots=True)
class Move:
    part: Part
    #: The rows per window, or the grid of a store's array, whose files are the windows.
    cut: int | Grid
    #: Windows hold every so-manyth id: first those of one remainder, then those of the next.
    stride: int = 1

    def __len__(self) -> int:
        if isinstance(self.cut, Grid):
            return len(self.cut)
        short, longer = divmod(len(self.part.ids), self.stride)
        return longer * ceil_div(short + 1, self.cut) + (self.stride - longer) * ceil_div(short, self.cut)

    def windows(self) -> Iterator[range]:
        ids, cut = self.part.ids, self.cut
        if isinstance(cut, Grid):
            return (ids[as_slice(rows)] for rows in cut)
        return (
            window for first in range(min(self.stride, len(ids))) for window in split(ids[first :: self.stride], cut)
        )

    @property
    def window_bytes(self) -> int:
        rows = self.cut.cells if isinstance(self.cut, Grid) else min(self.cut, len(self.part.ids))
        return rows * self.part.row_bytes


@dataclass(frozen=True, slots=True)
class Plan:
    moves: tuple[Move, ...]
    threads: int

    @property
    def nbytes(self) -> int:
        return sum(move.part.nbytes for move in self.moves)

    def __len__(self) -> int:
        """The number of tasks."""
        return sum(map(len, self.moves))

    def tasks(self) -> Iterator[tuple[Part, range]]:
        return ((move.part, ids) for move in self.moves for ids in move.windows())


def make_plan(
    source: Source, parts: Sequence[Part], budget: Budget, grid_of: Callable[[Part, int], Grid] | None = None
) -> Plan:
    """Cut parts into windows: the files that `grid_of` gives for a store, or else what suits the source."""
    moves = tuple(
        Move(part, grid_of(part, budget.window) if grid_of else _window_rows(part, source.grain(part), budget))
        for part in source.schedule([part for part in parts if part.nbytes])
    )
    largest = max((move.window_bytes for move in moves), default=0)
    # Evening out a store's files can take them a little past the window.
    threads = budget.threads_for(largest) if largest > budget.window * 9 // 8 else budget.threads
    if not threads:
        raise too_little_memory(None, BASELINE + 2 * largest + max(largest, FILE_SIZE) + 8 * MIB)
    return Plan(moves, threads)


def plan_between_tensors(
    source: Source, parts: Sequence[Part], budget: Budget, written_shards: Callable[[Part], int]
) -> Plan:
    """A plan for an output whose tensors deal a part's rows round-robin to `written_shards` places.

    Consecutive ids lie in as many separate runs as there are shards. Where the source is interleaved too, ids that
    are a common divisor apart stay together on both sides, so windows of those are a few long runs.
    """
    shards = {part: (interleaving(source, part), written_shards(part)) for part in parts}
    most_runs = max((max(pair) // math.gcd(*pair) for pair in shards.values()), default=1)
    plan = make_plan(source, parts, budget.for_runs(most_runs))
    return replace(plan, moves=tuple(replace(move, stride=math.gcd(*shards[move.part])) for move in plan.moves))


def _window_rows(part: Part, grain: int, budget: Budget) -> int:
    rows = max(budget.window // part.row_bytes, 1)
    return rows // grain * grain or rows
