"""Knowing a tensor that is saved in even partitions with no Python work for each of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from embedckpt.common.dtypes import ENCODED
from embedckpt.common.protos import message_classes
from embedckpt.formats.base import Tensor
from embedckpt.formats.boxes import Partitions
from embedckpt.formats.bundle.schema import DTYPE_NAMES
from embedckpt.formats.bundle.stored import Stored

T = TypeVar("T")


@cache
def _merged_entry() -> Any:
    """An entry whose slices and spans are not declared as repeated, so that protobuf merges them into two lists."""
    schema = {
        "Dim": ["1 int64 size"],
        "Shape": ["2 repeated Dim dim", "3 bool unknown_rank"],
        "Spans": ["1 repeated int64 starts", "2 repeated int64 lengths"],
        "Slices": ["1 Spans spans"],
        "Entry": ["1 int32 dtype", "2 Shape shape", "7 Slices slices"],
    }
    return message_classes("merged_bundle", schema)["Entry"]


def partitioned_tensor(key: str, value: bytes) -> Tensor | None:
    """The matrix of numbers that an entry describes, if its slices, in any order, are even runs of rows."""
    entry = _merged_entry().FromString(value)
    dtype, shape = DTYPE_NAMES.get(entry.dtype), [dim.size for dim in entry.shape.dim]
    if dtype is None or dtype in ENCODED or len(shape) != 2 or entry.shape.unknown_rank:
        return None
    (rows, dim), lengths = shape, list(entry.slices.spans.lengths)
    count = len(lengths) // 2
    if not 1 < count <= rows or not 0 < rows * dim < 1 << 63 or lengths[1::2] != [dim] * count:
        return None
    short, longer = divmod(rows, count)
    turn = longer * (short + 1)
    starts = [*range(0, turn, short + 1), *range(turn, rows, short)]
    is_even = sorted(lengths[::2]) == [short] * (count - longer) + [short + 1] * longer
    if not is_even or sorted(entry.slices.spans.starts) != starts[1:]:  # a start of 0 is left out
        return None
    return Tensor(key, dtype, (rows, dim), Partitions(rows, dim, count))


def deferring(tensor: Tensor, parse: Callable[[], Stored]) -> Stored:
    """A tensor whose slices' entries are parsed only when its blocks, or its lost slices, are looked at."""
    return Stored(tensor, _Deferred(lambda: parse().blocks), (), _Deferred(lambda: parse().lost))


class _Deferred(Sequence[T]):
    def __init__(self, items: Callable[[], Sequence[T]]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items())

    def __getitem__(self, index: Any) -> Any:
        return self._items()[index]

    def __iter__(self) -> Iterator[T]:
        return iter(self._items())
