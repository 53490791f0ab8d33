"""Running a plan whose edited tables need passes over the source first: for a mean, or to reorder rows.

Those passes run between stages of the plan, not inside a window. So they have the whole budget, and an interrupt
stops them as soon as it would stop a copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from embedckpt.common.errors import RequestError
from embedckpt.conventions.catalog import Part, Source, Target
from embedckpt.edits.table import EditedTable
from embedckpt.storage.scratch import Scratch
from embedckpt.transfer.budget import Budget
from embedckpt.transfer.plan import Plan
from embedckpt.transfer.runner import Progress, for_each_window, read_window

#: By their names in the output.
Tables = Mapping[str | None, EditedTable]


def _inputs(tables: Tables, part: Part) -> list[tuple[EditedTable, str]]:
    table = tables.get(part.table)
    return [(table, slot) for slot in table.change.inputs(part.name)] if table else []


def scratch_needed(tables: Tables, parts: Sequence[Part]) -> int:
    """The most that is in scratch space at once: each slot, from the first part that needs it to the last."""
    uses = Counter(each for part in parts for each in _inputs(tables, part))
    held: dict[tuple[EditedTable, str], int] = {}
    most = 0
    for part in parts:
        inputs = _inputs(tables, part)
        held |= {(table, slot): table.scratch_bytes(slot) for table, slot in inputs}
        most = max(most, sum(held.values()))
        uses.subtract(inputs)
        held = {each: size for each, size in held.items() if uses[each]}
    return most


def copy_in_stages(
    plan: Plan,
    source: Source,
    target: Target,
    tables: Tables,
    budget: Budget,
    scratch: Scratch,
    progress: Progress | None,
) -> None:
    """Like `copy`, for a source that gives these edited tables."""
    uses = Counter(each for move in plan.moves for each in _inputs(tables, move.part))
    start, done, total = 0, 0, plan.nbytes

    def report(moved: int, _: int) -> None:
        if progress:
            progress(done + moved, total)

    def is_prepared(part: Part) -> bool:
        return part.table not in tables or tables[part.table].is_prepared(part.name)

    try:
        while start < len(plan.moves):
            first = plan.moves[start].part
            if not is_prepared(first):
                tables[first.table].prepare(first.name, budget, scratch)
            ahead = range(start + 1, len(plan.moves))
            stop = next((number for number in ahead if not is_prepared(plan.moves[number].part)), len(plan.moves))
            stage = replace(plan, moves=plan.moves[start:stop])
            for_each_window(stage, lambda part, ids: target.write(part, ids, read_window(source, part, ids)), report)
            for table, slot in (each for move in stage.moves for each in _inputs(tables, move.part)):
                uses[table, slot] -= 1
                if not uses[table, slot]:
                    table.release(slot)
            start, done = stop, done + stage.nbytes
    except RequestError:
        source.check()  # a value that is refused may be one that was damaged
        raise
    finally:
        for table, slot in uses:
            table.release(slot)
    source.check()
