"""Pinning all the files below a folder to the versions that are there now."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter

from embedckpt.common.errors import ConflictError
from embedckpt.storage.concurrent import concurrently
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location, buckets

#: A bucket lists a thousand objects at a time. A folder with more than this is skimmed, if that is allowed.
MOST_LISTED = 5000


@dataclass(frozen=True, slots=True)
class Skimming:
    """In the outermost folders that hold a file called `marker`, pin of each folder only its `heads`, if it has any."""

    marker: str
    heads: Collection[str]
    #: Receives the relative path of each folder that was skimmed.
    skimmed: list[str] = field(default_factory=list)


def pin_below(folder: Location, skimming: Skimming | None = None) -> dict[str, InputFile]:
    """Every file below a folder, by relative path. Its own entries may be links to folders."""
    try:
        if not folder.is_remote:
            return _in_folder(folder, "", skimming) if folder.is_folder() else {}
        if skimming and (few := buckets().below(folder, MOST_LISTED + 1)) and len(few) > MOST_LISTED:
            return _skim_bucket(folder, "", skimming)
        entries = few if skimming else buckets().below(folder)
        return {each.name: InputFile.from_entry(folder / each.name, each) for each in entries}
    except FileNotFoundError as error:
        raise ConflictError(
            "the folder changed while it was being read",
            file=folder,
            remedy="run this again once its writer has finished",
        ) from error


def _in_folder(place: Location, prefix: str, skimming: Skimming | None) -> dict[str, InputFile]:
    with os.scandir(place.path) as scan:
        entries = sorted(scan, key=attrgetter("name"))
    here = skimming if skimming and (place / skimming.marker).is_file() else None
    files = {}
    for entry in entries:
        child, path = Location(entry.path) if prefix else place / entry.name, prefix + entry.name
        if entry.is_file():
            files[path] = InputFile(child)
        elif entry.is_dir(follow_symlinks=not prefix):
            files |= (here and _heads(child, path, here)) or _in_folder(child, f"{path}/", None if here else skimming)
    return files


def _skim_bucket(place: Location, prefix: str, skimming: Skimming) -> dict[str, InputFile]:
    level = buckets().level(place)

    def inside(name: str) -> dict[str, InputFile]:
        child, path = place / name, prefix + name
        if skimming.marker not in level.files:
            return _skim_bucket(child, f"{path}/", skimming)
        return _heads(child, path, skimming) or {f"{path}/{rest}": file for rest, file in pin_below(child).items()}

    files = {prefix + name: InputFile.from_entry(place / name, entry) for name, entry in level.files.items()}
    for found in concurrently(inside, level.folders):
        files |= found
    return dict(sorted(files.items(), key=lambda item: item[0].split("/")))


def _heads(folder: Location, path: str, skimming: Skimming) -> dict[str, InputFile]:
    heads = {f"{path}/{head}": InputFile(folder / head) for head in skimming.heads if (folder / head).is_file()}
    if heads:
        skimming.skimmed.append(path)
    return heads
