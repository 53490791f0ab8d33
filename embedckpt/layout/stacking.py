"""SparseCore stacks: tables padded, dealt to shards and laid one below another in one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.common.ranges import round_up
from embedckpt.layout.table import Table

#: Rows per shard, and columns, are padded to a multiple of this.
ALIGNMENT = 8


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
