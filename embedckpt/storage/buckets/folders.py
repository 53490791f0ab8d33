"""Folders in a bucket, which has none: a folder is a prefix with something below it, or a placeholder object."""

from __future__ import annotations

from dataclasses import dataclass, replace

from embedckpt.storage.buckets import objects
from embedckpt.storage.buckets.objects import FOLDER_SUFFIX, Entry
from embedckpt.storage.concurrent import concurrently
from embedckpt.storage.location import Location


@dataclass(frozen=True, slots=True)
class Level:
    """What is directly in a folder."""

    files: dict[str, Entry]
    folders: set[str]


class Folders:
    """Questions about places in buckets, each answered by the server."""

    def level(self, folder: Location) -> Level:
        found, start = Level({}, set()), len(folder.prefix)
        for page in objects.pages(folder, folder.prefix, delimited=True):
            found.folders.update(prefix[start:-1] for prefix in page.prefixes)
            for entry in page.entries:
                name = entry.name[start:]
                if objects.is_placeholder(entry):
                    found.folders.add(name.removesuffix(FOLDER_SUFFIX).rstrip("/"))
                else:
                    found.files[name] = replace(entry, name=name)
        found.folders.discard("")
        return found

    def entry_of(self, location: Location) -> Entry | None:
        return objects.stat(location)

    def is_folder(self, location: Location) -> bool:
        return any(page.entries for page in objects.pages(location, location.prefix, size=1)) or not location.key

    def exists(self, location: Location) -> bool:
        return any(concurrently(lambda test: test(location), (self.is_folder, self.entry_of)))

    def names(self, folder: Location) -> list[str]:
        found = self.level(folder)
        return sorted({*found.files, *found.folders})

    def below(self, folder: Location) -> list[Entry]:
        """Every file below a folder, in the order of a walk through sorted names."""
        return sorted(objects.entries(folder), key=lambda entry: entry.name.split("/"))

    def remove(self, location: Location) -> None:
        root = f"{location.scheme}://{location.bucket}"
        own = [location.key, location.key + FOLDER_SUFFIX] if location.key else []
        for page in objects.pages(location, location.prefix):
            objects.delete_all(Location(f"{root}/{key}") for key in (*own, *(entry.name for entry in page.entries)))
            own = []


def folders_now() -> Folders:
    return Folders()
