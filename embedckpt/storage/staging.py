"""The hidden folder in which an output is built."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from types import TracebackType
from typing import Self

from embedckpt.storage.location import Location
from embedckpt.storage.locks import HeldFile, read_if_held
from embedckpt.storage.publish import make_durable_folder

_STAGING = re.compile(r"(\.embedckpt-unfinished-[0-9a-f]{16})(\.lock)?")


def is_staging(name: str) -> bool:
    """Whether a name in a folder is some run's unfinished output."""
    return _STAGING.fullmatch(name) is not None


def sweep_staging(folder: Location) -> None:
    """Remove what dead runs left unfinished in a folder."""
    names = folder.names()
    for stem in {match[1] for name in names if (match := _STAGING.fullmatch(name))}:
        with suppress(OSError):  # another user's, or another sweeper was quicker
            # A folder is made only once its lock is held, so one that was listed first is not a newcomer's.
            if read_if_held(folder / f"{stem}.lock") is None and stem in names:
                (folder / stem).remove()


class Staging:
    """A hidden folder in which an output is built, on the file system where it will be published.

    Leaving the context removes whatever is still in it. If the process is killed, the next `Staging`
    in the same place does.
    """

    def __init__(self, output: Location, *, beside: bool = False) -> None:
        """It is inside `output` if that is a folder, which may be a mount point, unless `beside` is set."""
        home = output if output.is_folder() and not beside else output.parent
        make_durable_folder(home)
        for place in {home, output.parent}:
            with suppress(PermissionError):
                sweep_staging(place)
        stem = f".embedckpt-unfinished-{os.urandom(8).hex()}"
        try:
            self._held = HeldFile(home / f"{stem}.lock")
        except OSError as error:
            error.filename = str(output)
            raise
        self.folder = home / stem

    def __enter__(self) -> Self:
        try:
            self.folder.make_folder()
        except BaseException:
            self._held.release()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with suppress(OSError):
            self.folder.remove()
        self._held.release()
