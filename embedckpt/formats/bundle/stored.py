"""A tensor of a checkpoint, and where its blocks lie in the data files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from embedckpt.formats.base import Box, Tensor


class Block(NamedTuple):
    """The stored bytes of a whole tensor, or of one slice."""

    box: Box
    shard: int
    offset: int
    size: int
    crc: int


class Stored(NamedTuple):
    tensor: Tensor
    #: Sorted by box.
    blocks: Sequence[Block]
    #: Parts of the tensor that no listed slice covers.
    gaps: Sequence[Box] = ()
    #: Slices that are listed, and have no entry.
    lost: Sequence[Box] = ()
