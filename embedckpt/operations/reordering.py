"""Checks before rows change places: only tables are reordered, and nothing of a table is left behind."""

from __future__ import annotations

from collections import defaultdict

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.conventions.blueprint import Binding, Blueprint
from embedckpt.conventions.catalog import Catalog
from embedckpt.layout.optimizers import PARAMETERS
from embedckpt.layout.rowmap import RowMap


def check_reordering(cargo: Catalog, output: Blueprint | None) -> None:
    """`output` is None for a store, which knows rows by their ids."""
    origin = cargo.origin
    moved = {}
    for holding in cargo.holdings:
        name, in_order = holding.table.name, RowMap(holding.table.rows)
        before = origin.tables[name].rows if origin and name in origin.tables else in_order
        after = output.tables[name].rows if output else cargo.placement.row_map(holding.table)
        if before != after and not (_is_plain(before) and _is_plain(after)):
            moved[name] = holding
    if guessed := [name for name, holding in moved.items() if not holding.named]:
        raise RequestError(
            f"this would reorder the rows of {listed(guessed)}, and nothing says that they are tables",
            file=cargo.location,
            remedy="name the tables with --source-table KEY or --source-layout FILE; a dense kernel can look like one",
        )
    if origin:
        _refuse_stranded_state(cargo, origin, [origin.tables[name] for name in moved if name in origin.tables], output)


def _is_plain(rows: RowMap) -> bool:
    return rows.in_id_order and rows.stride is None


def _refuse_stranded_state(cargo: Catalog, origin: Blueprint, moved: list[Binding], output: Blueprint | None) -> None:
    """Another tensor with a table's shape and name, such as a moving average, has the table's old row order."""
    by_shape = defaultdict(list)
    for tensor in cargo.others:
        by_shape[tensor.shape].append(tensor.key)
    for binding in moved:
        if output is None and _is_plain(binding.rows):
            continue
        name = binding.table.name
        stack = origin.placement.members[name][0].name if name in origin.placement.members else name
        for key in by_shape.get(origin.tensors[binding.keys[PARAMETERS]].shape, ()):
            if stack.rpartition("/")[2] in key or binding.keys[PARAMETERS] in key:
                raise RequestError(
                    f"tensor {quoted(key)} seems to be state of table {quoted(name)}, whose rows would move without it",
                    file=cargo.location,
                    tensor=key,
                    remedy="leave out the other tensors with --tables-only, take them from --like, "
                    "or have it moved as a table of its own with --source-table",
                )
