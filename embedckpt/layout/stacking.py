"""SparseCore stacks: tables padded, dealt to shards and laid one below another in one tensor."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.common.ranges import round_up
from embedckpt.layout.table import MAX_DIM, Table

#: Rows per shard, and columns, are padded to a multiple of this.
ALIGNMENT = 8

MAX_STACK_ROWS = 1 << 48


@dataclass(frozen=True, slots=True)
class Member:
    """A table's place in its stack."""

    table: str
    padded_rows: int
    #: The row, within every shard, at which the table starts.
    offset: int
    #: The shard that holds id 0.
    rotation: int


@dataclass(frozen=True, slots=True)
class Stack:
    """A tensor of [shards * rows_per_shard, width] per slot. `members` ascend by offset."""

    name: str
    rows_per_shard: int
    width: int
    members: tuple[Member, ...]


def build_stack(name: str, tables: Sequence[Table], shards: int, rotation_step: int) -> Stack:
    """Stack tables in the given order as TensorFlow and JAX do; they rotate by the cores per device."""
    if len({table.slots for table in tables}) > 1 or len({table.optimizer for table in tables}) > 1:
        raise RequestError(
            f"the tables of stack {quoted(name)} have different optimizers",
            expected="one optimizer per stack",
            found=listed(f"{table.name}: {table.optimizer}" for table in tables),
            remedy="give them different stacks",
        )
    members: list[Member] = []
    offset = 0
    for position, table in enumerate(tables):
        padded_rows = round_up(table.rows, ALIGNMENT * shards)
        members.append(Member(table.name, padded_rows, offset, position * rotation_step % shards))
        offset += padded_rows // shards
    return Stack(name, offset, round_up(max(table.dim for table in tables), ALIGNMENT), tuple(members))


def check_stack(stack: Stack, tables: Iterable[Table], shards: int) -> None:
    """Refuse a stack from a file unless every id of its tables has a row of its own inside it.

    `tables` must include the stack's own. A caller that read it from a checkpoint may report damage instead.
    """

    def require(holds: bool, fault: str, expected: str, found: int) -> None:
        if not holds:
            raise RequestError(f"stack {quoted(stack.name)}: {fault}", expected=expected, found=f"{found:,}")

    if not stack.name or not stack.members:
        raise RequestError(f"stack {quoted(stack.name)} has no {'tables' if stack.name else 'name'}")
    require(shards > 0, "impossible number of shards", "1 or more", shards)
    rows = stack.rows_per_shard * shards
    require(0 < rows <= MAX_STACK_ROWS, "impossible number of rows", f"1 to {MAX_STACK_ROWS:,}", rows)
    require(0 < stack.width <= MAX_DIM, "impossible width", f"1 to {MAX_DIM:,}", stack.width)
    unplaced = {table.name: table for table in tables}
    end = 0
    for member in stack.members:
        it = f"table {quoted(member.table)}"
        table = unplaced.pop(member.table, None)
        if table is None:
            raise RequestError(f"stack {quoted(stack.name)}: {it} is unknown, or is in it twice")
        padded, offset, rotation = member.padded_rows, member.offset, member.rotation
        require(table.dim <= stack.width, f"{it} is wider than the stack", f"at most {stack.width:,}", table.dim)
        require(padded >= table.rows, f"{it} has too few padded rows", f"at least {table.rows:,}", padded)
        require(padded % shards == 0, f"{it} is padded unevenly", f"a multiple of {shards:,} rows", padded)
        require(0 <= rotation < shards, f"{it} has an impossible rotation", f"0 to {shards - 1:,}", rotation)
        require(offset >= end, f"{it} overlaps what comes before it", f"an offset of at least {end:,}", offset)
        end = offset + padded // shards
        require(
            end <= stack.rows_per_shard, f"{it} ends outside the stack", f"{stack.rows_per_shard:,} rows per shard", end
        )
