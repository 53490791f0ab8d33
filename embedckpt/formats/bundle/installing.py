"""Putting a checkpoint into a folder that exists, so that a kill leaves all of the old one or all of the new.

1. A marker that names the prefix is put in the folder.
2. The data files and the side file move in, under names that the old index does not use.
3. The index moves in. That is the commit.
4. The `checkpoint` file is replaced. (In a folder that had no checkpoint this comes before the commit, so
   that the commit alone completes the output.)
5. `settle` removes the files of the prefix that its index does not use, and then the marker.

Whoever finds a marker while holding the folder's lock knows that its writer is dead, and takes step 5.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from embedckpt.common.errors import DamagedDataError, RequestError
from embedckpt.common.sizes import KIB
from embedckpt.formats.bundle.index import MAX_INDEX_SIZE, shard_count
from embedckpt.formats.bundle.prefix import Prefix
from embedckpt.formats.bundle.state import STATE_NAME, listed_paths
from embedckpt.storage import publish
from embedckpt.storage.files import write_file
from embedckpt.storage.location import Location

_MARKER = ".embedckpt-incoming"


def current(prefix: Prefix) -> tuple[int, str] | None:
    """The number of data files and the digest of the index under a prefix, if a readable one is there."""
    if prefix.index.is_file() and (data := publish.read_current(prefix.index, MAX_INDEX_SIZE)):
        with suppress(DamagedDataError, RequestError):
            return shard_count(data, prefix.index), hashlib.sha256(data).hexdigest()
    return None


def install(staged: Prefix, folder: Location, digest: str) -> None:
    """Move a durable checkpoint, with the `checkpoint` file beside it, into a folder whose lock is held."""
    target = Prefix(folder, staged.name)
    state = staged.folder / STATE_NAME
    first_checkpoint = not (folder / STATE_NAME).exists() and not _has_index(folder)
    ahead = [part for part in staged.parts() if part != staged.index]
    marker = staged.folder / _MARKER
    write_file(marker, staged.name.encode())
    publish.sync(marker)
    try:
        _move_in(folder, [marker])
        target.side_file(digest).remove()  # from an earlier output with the same values
        _move_in(folder, [*ahead, state] if first_checkpoint else ahead)
        publish.publish(staged.index, target.index, overwrite=True)
        if not first_checkpoint:
            _move_in(folder, [state])
    finally:
        with suppress(OSError):  # the marker stays, and the next writer tries again
            settle(folder)


def _move_in(folder: Location, files: Sequence[Location]) -> None:
    for file in files:
        publish.move(file, folder / file.name)
    publish.sync(folder)


def settle(folder: Location) -> None:
    """Clear up after the last `install` into a folder whose lock is held, however far it got."""
    marked = publish.read_current(folder / _MARKER, KIB)
    if marked is None:
        return
    if (name := marked.decode(errors="replace")).isprintable() and "/" not in name:
        for unused in _unused(Prefix(folder, name)):
            unused.remove()
        publish.sync(folder)
    (folder / _MARKER).remove()


def _unused(prefix: Prefix) -> Sequence[Location]:
    if not prefix.index.exists():
        premature = not _has_index(prefix.folder) and listed_paths(prefix.folder) == [prefix.name]
        return [*prefix.parts(), *([prefix.folder / STATE_NAME] if premature else [])]
    if (found := current(prefix)) is None:
        return []  # a damaged index does not say which files are its own
    used = set(prefix.parts_of(*found))
    return [part for part in prefix.parts() if part not in used]


def _has_index(folder: Location) -> bool:
    return any(name.endswith(".index") for name in folder.names())
