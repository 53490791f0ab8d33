"""Overlapping the requests to a bucket. A folder answers at once, so there the same work is done in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

from embedckpt.storage.concurrent import concurrently
from embedckpt.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")


def for_each(place: Location, work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    return concurrently(work, items) if place.is_remote else [work(item) for item in items]


def both(place: Location, first: Callable[[], T], second: Callable[[], R]) -> tuple[T, R]:
    calls: list[Callable[[], object]] = [first, second]
    return cast(tuple[T, R], tuple(for_each(place, lambda call: call(), calls)))
