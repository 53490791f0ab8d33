"""The files of a tree. Those of a large one's arrays are listed and pinned only when they are needed."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from embedckpt.formats.orbax.zarr import METADATA_KEY
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location
from embedckpt.storage.overlapping import for_each
from embedckpt.storage.pinning import pin_below

#: A tree of up to so many chunks is pinned whole when it is opened.
MOST_PINNED_AT_ONCE = 10_000


class ChunkFiles:
    """Thread-safe. Of the `skimmed` folders, `pinned` has only the Zarr metadata at first."""

    def __init__(self, folder: Location, pinned: dict[str, InputFile], skimmed: Iterable[str]) -> None:
        self.pinned = pinned
        self._folder = folder
        self._skimmed = set(skimmed)
        self._lock = threading.Lock()

    @property
    def is_skimmed(self) -> bool:
        return bool(self._skimmed)

    def get(self, key: str, /) -> InputFile | None:
        if key not in self.pinned:
            with self._lock:
                self._pin({key.partition("/")[0]})
        return self.pinned.get(key)

    def pin_all(self, but: Iterable[str] = ()) -> None:
        with self._lock:
            self._pin(self._skimmed.difference(but))

    def _pin(self, names: set[str]) -> None:
        wanted = sorted(names & self._skimmed)
        for name, files in zip(wanted, for_each(self._folder, self._files_of, wanted), strict=True):
            self.pinned.update({path: file for path, file in files.items() if path not in self.pinned})
            self._skimmed.remove(name)

    def _files_of(self, name: str) -> dict[str, InputFile]:
        files = {f"{name}/{path}": file for path, file in pin_below(self._folder / name).items()}
        for head in filter(None, (self.pinned.get(f"{name}/{key}") for key in METADATA_KEY.values())):
            head.check_unchanged()  # or else these are the chunks of another array
        return files
