"""Making a task's files durable before its receipt is given, which a worker may do while its next task runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from embedckpt.storage._syscalls import evict
from embedckpt.storage.files import opened
from embedckpt.storage.location import Location
from embedckpt.storage.publish import sync

_postponed: ContextVar[list[Location] | None] = ContextVar("postponed", default=None)


def settle(files: Iterable[Location]) -> None:
    """Make files durable: now, or else, within `postponing`, before anyone hears of them. Objects are already."""
    local = [file for file in files if not file.is_remote]
    if (postponed := _postponed.get()) is not None:
        postponed += local
        return
    for file in local:
        sync(file)


@contextmanager
def postponing() -> Iterator[list[Location]]:
    """Collect what this thread would `settle`. Give each file to `catch_up` before reporting the work."""
    files: list[Location] = []
    token = _postponed.set(files)
    try:
        yield files
    finally:
        _postponed.reset(token)


def catch_up(file: Location) -> None:
    """Make a file durable, and free its cache: a worker does not read it, and reused pages are the fastest."""
    with opened(file, os.O_RDONLY) as fd:
        os.fsync(fd)
        evict(fd)
