"""The files that a snapshot keeps byte for byte: a checkpoint's companions, and a container around its tensors."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from embedckpt.backup.records import KeptFile
from embedckpt.backup.spans import Spans, outside
from embedckpt.common.errors import ConflictError
from embedckpt.formats.base import Reader, Tensor
from embedckpt.formats.single_file.reading import StoredReader
from embedckpt.storage.buckets import objects
from embedckpt.storage.concurrent import concurrently
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location
from embedckpt.storage.overlapping import both
from embedckpt.storage.pinning import pin_below
from embedckpt.storage.staging import is_staging

VARIABLES = "variables"
GRAPH_SUFFIX = ".meta"

_SAVED_MODEL_NAMES = ("saved_model.pb", "saved_model.pbtxt")


@dataclass(frozen=True, slots=True)
class Package:
    """How a checkpoint lies on disk."""

    packaging: Literal["tensors", "saved_model", "file", "folder"]
    #: The folder that the paths of kept files start from.
    root: Location
    #: The files and folders to keep, but for the files that the format's writer makes.
    kept: tuple[Location, ...] = ()
    written: tuple[Location, ...] = ()


def package_of(reader: Reader, given: Location) -> Package:
    """`given` is the path that the user named."""
    location, own = reader.location, tuple(reader.files())
    if reader.contents.format in ("hdf5", "safetensors"):
        if given.is_folder():
            return Package("folder", given, (given,))
        return Package("folder" if own[1:] else "file", location.parent, own)
    if reader.contents.format != "tf":
        return Package("tensors", location.parent, written=own)
    model = location.parent.parent
    if location.name == location.parent.name == VARIABLES and any((model / n).is_file() for n in _SAVED_MODEL_NAMES):
        return Package("saved_model", model, (model,), own)
    graph = location.parent / f"{location.name}{GRAPH_SUFFIX}"
    return Package("tensors", location.parent, () if graph.is_folder() else (graph,), own)


def _leaves(location: Location) -> Iterator[Location]:
    """All that has nothing below it, at or below a location. Links are followed: what they lead to is kept."""
    if names := [name for name in location.names() if not is_staging(name)]:
        for name in names:
            yield from _leaves(location / name)
    elif location.exists() or location.is_link():
        yield location


def _objects(location: Location) -> list[InputFile]:
    """The object at a location in a bucket, or those below it, from one listing."""
    below, own = both(location, lambda: pin_below(location), lambda: objects.stat(location))
    files = [file for path, file in below.items() if not any(map(is_staging, path.split("/")))]
    return files or ([InputFile(location, own)] if own else [])


class Pinned:
    """Some files and folders as they are now."""

    def __init__(self, locations: Iterable[Location]) -> None:
        self._locations = tuple(locations)
        self._listing, self._objects = self._list(), self._list_objects()
        try:
            self.files = [*(InputFile(leaf) for leaf in self._listing if leaf.is_file()), *self._objects.values()]
        except FileNotFoundError as error:
            raise _changed(error.filename) from None
        self.empty_folders = [leaf for leaf in self._listing if leaf.is_folder()]
        #: Links that lead nowhere, pipes and the like.
        self.unreadable = sorted(set(self._listing) - {file.location for file in self.files} - set(self.empty_folders))

    def _list(self) -> list[Location]:
        return sorted({leaf for location in self._locations if not location.is_remote for leaf in _leaves(location)})

    def _list_objects(self) -> dict[Location, InputFile]:
        found = concurrently(_objects, (location for location in self._locations if location.is_remote))
        return dict(sorted({file.location: file for files in found for file in files}.items()))

    def check_unchanged(self) -> None:
        now = self._list_objects()
        if differing := {*self._list(), *now} ^ {*self._listing, *self._objects}:
            raise _changed(min(differing))
        for file in self.files:
            if file.location not in now or now[file.location].stamp != file.stamp:
                file.check_unchanged()


def _changed(file: object) -> ConflictError:
    remedy = "run this again once its writer has finished"
    return ConflictError("a file of the source came or went while it was being read", file=file, remedy=remedy)


def relative(location: Location, root: Location) -> str:
    """The path of a file from its root, however each of them was spelled.

    >>> relative(Location("./a//b/c"), Location("a"))
    'b/c'
    """
    return posixpath.relpath(location.path, root.path)


def holes_of(reader: Reader, root: Location) -> dict[str, dict[str, int]]:
    """The tensors that lie in each file as plain bytes, by offset. Of several names for the same bytes, the first."""
    places = reader.places() if isinstance(reader, StoredReader) else {}
    sizes = {tensor.key: tensor.nbytes for tensor in reader.contents.tensors}
    holes: dict[str, dict[str, int]] = {}
    reached: dict[Location, int] = {}
    for key, (file, offset) in sorted(places.items(), key=lambda item: item[1]):
        if sizes.get(key) and offset >= reached.get(file, 0):
            holes.setdefault(relative(file, root), {})[key], reached[file] = offset, offset + sizes[key]
    return holes


def kept_bytes(file: KeptFile, tensors: Mapping[str, Tensor]) -> Spans:
    return outside(file.size, (range(offset, offset + tensors[key].nbytes) for key, offset in file.holes.items()))
