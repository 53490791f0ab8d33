"""What the jobs that only read have in common."""

from __future__ import annotations

from dataclasses import replace

from embedckpt.common.sizes import MIB
from embedckpt.operations.options import Resources, budget_of
from embedckpt.store.grid import FILE_SIZE
from embedckpt.transfer.budget import Budget

# Besides its windows, a thread holds one file of a store, the formats' buffers and the temporaries of a tile.
_BESIDE_WINDOWS = FILE_SIZE + 8 * MIB


def scan_budget(resources: Resources, windows: int) -> Budget:
    """The budget of a job whose threads each hold this many windows, and one more while rows are gathered."""
    budget = budget_of(resources)
    room = (budget.spare // budget.threads - _BESIDE_WINDOWS) // (windows + 1)
    return replace(budget, window=min(budget.window, room))
