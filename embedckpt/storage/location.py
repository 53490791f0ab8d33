"""A place where bytes are or will be."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from embedckpt.common.errors import RequestError, quoted

PathLike: TypeAlias = str | os.PathLike[str]

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


@dataclass(frozen=True, slots=True, order=True)
class Location:
    """A file or a folder. `str()` gives it as the user spelled it, for messages."""

    path: str

    @classmethod
    def parse(cls, given: PathLike) -> Location:
        path = os.fspath(given)
        if _URL.match(path):
            raise RequestError(
                "only local paths are supported", file=path, remedy="copy it to a local folder, or mount it"
            )
        if not path or "\0" in path:
            raise RequestError(f"{quoted(path)} is not a path")
        return cls(path.rstrip("/") or "/")

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, relative: str) -> Location:
        """A location inside this one. A name that would lead out of it is refused."""
        if relative.startswith("/") or "\0" in relative or ".." in relative.split("/"):
            raise RequestError(f"the name {quoted(relative)} leads out of its folder", file=self)
        return Location(relative if self.path == "." else os.path.join(self.path, relative))

    def follow(self, reference: str) -> Location:
        """Where a path written in a file of this folder points. For reading only: it may lead anywhere."""
        return Location.parse(os.path.join(self.path, reference))

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def parent(self) -> Location:
        folder, name = os.path.split(self.path)
        if name in (".", ".."):
            return Location(os.path.dirname(os.path.abspath(self.path)))
        return Location(folder or ".")

    def resolved(self) -> Location:
        """The absolute location, with links followed."""
        return Location(os.path.realpath(self.path))

    def contains(self, other: Location) -> bool:
        """Whether `other` is this location or lies inside it, through links or not."""
        mine = self.resolved().path
        return os.path.commonpath([mine, other.resolved().path]) == mine

    def exists(self) -> bool:
        return self._mode() != 0

    def is_file(self) -> bool:
        return stat.S_ISREG(self._mode())

    def is_folder(self) -> bool:
        return stat.S_ISDIR(self._mode())

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def _mode(self) -> int:
        # Unlike os.path.exists, this does not take "permission denied" for "absent".
        try:
            return os.stat(self.path).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return 0

    def names(self) -> list[str]:
        """The names in this folder, sorted; none if there is no such folder."""
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def walk(self) -> Iterator[str]:
        """The relative path of every file below this folder, sorted. Links to folders are not followed."""
        for name in self.names():
            child = self / name
            if child.is_file():
                yield name
            elif not child.is_link():
                yield from (f"{name}/{below}" for below in child.walk())

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def remove(self) -> None:
        """Remove this file, or this folder with all in it. It may be gone already."""
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(self.path).st_mode):
                shutil.rmtree(self.path)
            else:
                os.unlink(self.path)

    def kvstore(self) -> dict[str, Any]:
        """This folder as a tensorstore kvstore spec."""
        return {"driver": "file", "path": os.path.join(self.resolved().path, "")}
