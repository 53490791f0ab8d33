"""A layout: tables in `table_id` order, and their placement."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from embedckpt.common.errors import RequestError, listed
from embedckpt.layout.placement import Placement
from embedckpt.layout.table import Table

MAX_TABLES = 100_000


@dataclass(frozen=True, slots=True)
class Job:
    """What a TPUEmbeddingConfiguration says of the job that wrote a checkpoint.

    That job saves a table in min(rows, hosts) partitions, and its config raises a smaller table's rows
    to the number of hosts.
    """

    hosts: int
    sharding: Literal["div", "mod"]


@dataclass(frozen=True, slots=True)
class Layout:
    tables: tuple[Table, ...]
    placement: Placement = field(default_factory=Placement)
    job: Job | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.tables) <= MAX_TABLES:
            raise RequestError(
                "the layout has no tables, or too many",
                expected=f"1 to {MAX_TABLES:,}",
                found=f"{len(self.tables):,}",
            )
        if repeated := [name for name, count in Counter(t.name for t in self.tables).items() if count > 1]:
            raise RequestError(f"more than one table is called {listed(repeated)}", remedy="rename one")
