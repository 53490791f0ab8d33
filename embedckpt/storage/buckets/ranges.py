"""Ranged reads of one version of an object, many at a time, in bounded memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from embedckpt.common.sizes import MIB
from embedckpt.storage.buckets import objects, values
from embedckpt.storage.buckets.failures import RejectedError
from embedckpt.storage.concurrent import concurrently
from embedckpt.storage.location import Location

#: The most that one request asks for.
REQUEST_SIZE = 4 * MIB
#: The most that a process has asked for and not yet received. tensorstore holds each answer whole.
IN_FLIGHT = 32 * MIB

_in_flight = 0
_landed = threading.Condition()


@contextmanager
def room_for(size: int) -> Iterator[None]:
    global _in_flight
    with _landed:
        _landed.wait_for(lambda: _in_flight + size <= IN_FLIGHT)
        _in_flight += size
    try:
        yield
    finally:
        with _landed:
            _in_flight -= size
            _landed.notify_all()


def is_current(location: Location, version: str) -> bool:
    entry = objects.stat(location)
    return entry is not None and entry.version == version


def read_into(location: Location, version: str, offset: int, out: memoryview) -> bool:
    """Fill `out`, which lies within this version. False if the object is no longer that version."""

    def read(start: int) -> bool:
        piece = out[start : start + REQUEST_SIZE]
        with room_for(len(piece)):
            try:
                found = values.read(location, slice(offset + start, offset + start + len(piece)))
            except RejectedError:
                # A range is refused, in several ways, if a shorter object has taken this one's place.
                if not is_current(location, version):
                    return False
                raise
            if found is None or not (found[1] == version if found[1] else is_current(location, version)):
                return False
            piece[:] = found[0]
            del found
        return True

    return all(concurrently(read, range(0, len(out), REQUEST_SIZE)))
