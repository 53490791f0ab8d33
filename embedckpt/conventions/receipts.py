"""Verifying a source that several processes read, each a part of it.

A checksum may cover more than one process reads. Each hands over the CRCs of the bytes that it did read, and the one
that commits takes them over and joins them. So nothing is read twice, and nothing goes unverified.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeAlias, runtime_checkable

from embedckpt.conventions.catalog import Source
from embedckpt.formats.base import Reader
from embedckpt.formats.extents import Seen

#: What is left to verify, for each of a source's readers.
SourceReceipt: TypeAlias = tuple[tuple[Seen, ...], ...]


@runtime_checkable
class _Summing(Protocol):
    """A reader whose checksums are settled by `check`, not as it reads."""

    def hand_over(self) -> tuple[Seen, ...]: ...

    def take_over(self, seen: Seen) -> None: ...


def readers_of(source: Source) -> list[Reader]:
    """The checkpoints behind a source. A store has none."""
    readers: Callable[[], list[Reader]] | None = getattr(source, "readers", None)
    return readers() if readers else []


def hand_over(source: Source) -> SourceReceipt:
    """Call while nothing reads, and follow with `source.check()`, which then verifies only the rest."""
    return tuple(reader.hand_over() if isinstance(reader, _Summing) else () for reader in readers_of(source))


def take_over(source: Source, receipt: SourceReceipt) -> None:
    """The next `source.check()` verifies what the receipt leaves open."""
    for reader, handed in zip(readers_of(source), receipt, strict=True):
        for seen in handed:
            assert isinstance(reader, _Summing)
            reader.take_over(seen)
