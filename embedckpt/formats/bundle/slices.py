"""The slices of a partitioned tensor: their keys in the index, and whether they cover it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise

from embedckpt.common.errors import quoted
from embedckpt.formats.base import Box, Tensor
from embedckpt.formats.boxes import Partitions
from embedckpt.formats.extents import box_size, describe_box

#: The length with which a slice's key spells a whole axis.
WHOLE_AXIS = -1

_MOST_SHOWN = 4


def slice_key(name: bytes, spans: Sequence[tuple[int, int]]) -> bytes:
    """The key of a slice, from its (start, length) on each axis.

    >>> slice_key(b"t", [(4, 6), (0, 3)]).hex()
    '00740001010284868083'
    """
    numbers = b"".join([_ordered(start) + _ordered(length) for start, length in spans])
    return b"%b\x01%c%b" % (slice_keys(name)[0], len(spans), numbers)


@lru_cache(maxsize=1)
def slice_keys(name: bytes) -> tuple[bytes, bytes]:
    """The keys of a tensor's slices, and no others, lie from the first of these to before the second."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    return b"\0%b\0\x01" % escaped, b"\0%b\0\x02" % escaped


@lru_cache(maxsize=4096)
def _ordered(value: int) -> bytes:
    """A signed number in as few bytes as can be, which sort as the numbers do."""
    size = max(value, ~value).bit_length() // 7 + 1
    return (value % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size)


def find_gaps(shape: Sequence[int], boxes: Iterable[Box]) -> list[Box]:
    """The blocks that no box covers. Raises ValueError if boxes overlap or reach outside the shape."""
    if isinstance(boxes, Partitions) and (boxes.rows, boxes.dim) == tuple(shape):
        return []
    filled = []
    for box in boxes:
        if len(box) != len(shape) or not all(0 <= a <= b <= n for (a, b), n in zip(box, shape, strict=True)):
            raise ValueError(f"the slice {describe_box(box)} lies outside the shape {list(shape)}")
        if box_size(box):
            filled.append(box)
    return list(_gaps(shape, filled, ())) if all(shape) else []


def _gaps(shape: Sequence[int], boxes: list[Box], outer: Box) -> Iterator[Box]:
    """Sweep the next axis of the block that `outer` begins, which every one of `boxes` spans."""
    axis = len(outer)
    rest = tuple((0, length) for length in shape[axis:])
    if not boxes:
        yield outer + rest
    elif len(boxes) == 1 and boxes[0][axis:] == rest:
        return
    elif not rest:
        raise ValueError(f"the slices {describe_box(boxes[0])} and {describe_box(boxes[1])} overlap")
    else:
        waiting = sorted(boxes, key=lambda box: box[axis], reverse=True)
        crossing: list[Box] = []
        for span in pairwise(sorted({0, shape[axis]}.union(*(box[axis] for box in boxes)))):
            crossing = [box for box in crossing if box[axis][1] > span[0]]
            while waiting and waiting[-1][axis][0] == span[0]:
                crossing.append(waiting.pop())
            yield from _gaps(shape, crossing, (*outer, span))


def describe_gaps(tensor: Tensor, gaps: Sequence[Box]) -> str:
    """Say which rows of a tensor are missing."""
    whole_rows = tuple((0, length) for length in tensor.shape[1:])
    parts = [
        f"rows {gap[0][0]:,} to {gap[0][1] - 1:,}" + ("" if gap[1:] == whole_rows else f" in {describe_box(gap)}")
        for gap in gaps[:_MOST_SHOWN]
    ]
    more = f" and {len(gaps) - _MOST_SHOWN:,} more blocks" if len(gaps) > _MOST_SHOWN else ""
    return f"tensor {quoted(tensor.key)} lacks {', '.join(parts)}{more}"
