"""Holding a batch's `embedding_spec` against the store. With another rotation, ids would still be in range."""

from __future__ import annotations

from collections.abc import Sequence

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.layout.hyperparameters import Hyperparameters
from embedckpt.layout.layout import Layout
from embedckpt.layout.optimizers import CUSTOM
from embedckpt.layout.placement import Placement
from embedckpt.layout.stacking import Stack
from embedckpt.layout.table import Table

SPEC = "embedding_spec"


def parse(text: str, file: str) -> Layout:
    from embedckpt.layout.files.embedding_spec import layout_of, parse_spec  # protobuf is slow to import

    return layout_of(parse_spec(text, file), file)


def agreed_hyperparameters(spec: Layout, tables: Sequence[Table]) -> dict[str, Hyperparameters]:
    """What the spec sets for each of the store's `tables`, once it is known to describe them."""
    theirs, found = {table.name: table for table in spec.tables}, {}
    for table in tables:
        it = f"table {quoted(table.name)}"
        if table.name not in theirs:
            raise _disagreement("the tables", it, listed(theirs))
        other = theirs[table.name]
        _require(f"the shape of {it}", (table.rows, table.dim), (other.rows, other.dim))
        if other.optimizer != CUSTOM:
            _require(f"the optimizer of {it}", table.optimizer, other.optimizer)
        found[table.name] = other.hyperparameters
    return found


def check_stack(spec: Layout, stack: Stack, placement: Placement) -> None:
    """The spec, which has every table of the stack, must place their rows as the store does."""
    _require("num_sparsecores", placement.num_shards, spec.placement.num_shards)
    theirs, _ = spec.placement.members[stack.members[0].table]
    it = f"stack {quoted(stack.name)}"
    _require(f"the tables of {it}", *([member.table for member in each.members] for each in (stack, theirs)))
    for ours, other in zip(stack.members, theirs.members, strict=True):
        _require(f"the shard_rotation of table {quoted(ours.table)}", ours.rotation, other.rotation)
        _require(f"the row_offset_in_shard of table {quoted(ours.table)}", ours.offset, other.offset)
    _require(f"the width of {it}", stack.width, theirs.width)


def _require(what: str, in_store: object, in_spec: object) -> None:
    if in_store != in_spec:
        raise _disagreement(what, str(in_store), str(in_spec))


def _disagreement(what: str, in_store: str, in_spec: str) -> RequestError:
    return RequestError(
        f"{SPEC} disagrees with the store about {what}",
        tensor=SPEC,
        expected=in_store,
        found=in_spec,
        remedy="use a store that is configured with this spec; `embedckpt convert --layout` makes one",
    )
