"""Locks that the kernel drops when their process dies, so that none ever needs a human."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from embedckpt.storage.files import opened, write_fully
from embedckpt.storage.location import Location


@contextmanager
def exclusive(location: Location) -> Iterator[None]:
    """Hold the lock file at `location`, waiting for it. For short sections only."""
    with opened(location, os.O_RDWR | os.O_CREAT) as fd:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield


class HeldFile:
    """A file with a unique name that says "its writer is alive" for as long as it is held."""

    def __init__(self, location: Location, contents: bytes = b"") -> None:
        self.location = location
        while True:
            self._fd = os.open(location.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            try:
                fcntl.flock(self._fd, fcntl.LOCK_EX)
                write_fully(self._fd, 0, contents)
            except BaseException:
                self.release()
                raise
            if os.fstat(self._fd).st_nlink:
                return
            os.close(self._fd)  # swept away as abandoned in the instant before it was locked

    def release(self) -> None:
        if self._fd >= 0:
            with suppress(OSError):
                os.unlink(self.location.path)
            os.close(self._fd)
            self._fd = -1


def read_if_held(location: Location) -> bytes | None:
    """The contents of a `HeldFile`, or None if its writer is gone; the file is then removed."""
    with suppress(FileNotFoundError), opened(location, os.O_RDONLY) as fd:
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return os.pread(fd, os.fstat(fd).st_size, 0)
        # Its writer may have made it anew since we opened it.
        if os.fstat(fd).st_nlink:
            with suppress(PermissionError):
                os.unlink(location.path)
    return None


def process_id() -> int:
    return os.getpid()
