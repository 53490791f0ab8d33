"""The blocks in which a tensor is saved."""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

#: A block of a tensor: (start, stop) on each axis.
Box: TypeAlias = tuple[tuple[int, int], ...]

_MOST_PARTITIONS = 1 << 16


@lru_cache(maxsize=64)
def partition_slices(rows: int, dim: int, shards: int) -> tuple[Box, ...]:
    """The slices in which TensorFlow saves a matrix that is spread over `shards` hosts, div or mod.

    >>> partition_slices(5, 3, 2)
    (((0, 3), (0, 3)), ((3, 5), (0, 3)))
    """
    count = min(rows, shards)
    if count < 2:
        return ()
    starts = (shard * (rows // count) + min(shard, rows % count) for shard in range(count + 1))
    return tuple((span, (0, dim)) for span in pairwise(starts))


def slices_to_json(slices: tuple[Box, ...]) -> Any:
    """Even partitions are stored as their number: a large job has thousands for every slot."""
    if 1 < len(slices) <= _MOST_PARTITIONS and len(slices[-1]) == 2:
        (_, rows), (_, dim) = slices[-1]
        if slices == partition_slices(rows, dim, len(slices)):
            return {"rows": rows, "dim": dim, "partitions": len(slices)}
    return slices


def slices_from_json(value: Any) -> tuple[Box, ...] | None:
    """The slices that a number of partitions stands for, or None for anything else."""
    numbers = [value.get(name) for name in ("rows", "dim", "partitions")] if isinstance(value, dict) else [None]
    if all(type(number) is int for number in numbers) and value["partitions"] <= _MOST_PARTITIONS:
        return partition_slices(*numbers)
    return None
