"""Checks before rows change places: only tables are reordered, and nothing of a table is left behind."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.conventions.blueprint import Binding, Blueprint
from embedckpt.conventions.catalog import Catalog
from embedckpt.edits.change import Change
from embedckpt.edits.stacks import restacked
from embedckpt.layout.optimizers import PARAMETERS
from embedckpt.layout.rowmap import RowMap
from embedckpt.layout.table import Table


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
        for key in by_shape.get(origin.tensors[binding.keys[PARAMETERS]].shape, ()):
            if _is_named_after(key, name, origin):
                raise _stranded(cargo, key, name)


def check_edited_state(cargo: Catalog, tables: Mapping[str, Table], changes: Mapping[str, Change]) -> list[str]:
    """Refuse to carry what a resize, a remap or a new stack would leave stale. Returns warnings of what it might.

    `cargo` is as it was before the edits; the edited `tables` and the `changes` go by its names.
    """
    origin, warnings = cargo.origin, []
    stacks = restacked(origin.placement, tables, changes, origin).stacks if origin else ()
    others = [tensor for tensor in cargo.others if not origin or tensor.key not in origin.descriptive]
    for table in cargo.tables:
        name = table.name
        is_edited = name in changes and changes[name].rows.are_changed
        shapes: set[tuple[int, ...]] = {(table.rows, table.dim)} if is_edited else set()
        stack = origin.placement.members.get(name, (None,))[0] if origin else None
        if origin and stack and name in origin.tables and (is_edited or stack not in stacks):
            shapes.add(origin.tensors[origin.tables[name].keys[PARAMETERS]].shape)
        by_row = [tensor.key for tensor in others if table.rows in tensor.shape] if is_edited else []
        stale = [tensor.key for tensor in others if tensor.shape in shapes] if shapes else []
        if stale := stale + [key for key in by_row if _is_named_after(key, name, origin)]:
            raise _stranded(cargo, stale[0], name)
        if by_row:
            warnings.append(
                f"{listed(by_row)} may have an entry for each of the {table.rows:,} old rows of table {quoted(name)}, "
                "and will be copied unedited"
            )
    return warnings


def _is_named_after(key: str, table: str, origin: Blueprint | None) -> bool:
    stack = origin.placement.members[table][0].name if origin and table in origin.placement.members else table
    own_key = origin.tables[table].keys[PARAMETERS] if origin and table in origin.tables else table
    return stack.rpartition("/")[2] in key or own_key in key


def _stranded(cargo: Catalog, key: str, table: str) -> RequestError:
    return RequestError(
        f"tensor {quoted(key)} seems to be state of table {quoted(table)}, whose rows would move without it",
        file=cargo.location,
        tensor=key,
        remedy="leave out the other tensors with --tables-only, take them from --like, "
        "or have it moved as a table of its own with --source-table",
    )
