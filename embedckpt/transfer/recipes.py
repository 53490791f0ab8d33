"""An open checkpoint cannot be sent to another process. What it takes to open the same one there can."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from embedckpt.common.errors import ConflictError, RequestError
from embedckpt.formats.base import Reader
from embedckpt.formats.registry import format_named, open_checkpoint
from embedckpt.storage.location import Location
from embedckpt.storage.opening import remembered_listings
from embedckpt.storage.scratch import Scratch

_scratch_of: WeakKeyDictionary[Reader, Scratch] = WeakKeyDictionary()


def open_for_any_process(location: Location, step: int | None, scratch: Scratch) -> Reader:
    """`open_checkpoint`, for a reader whose recipe is to name the same scratch space."""
    reader = open_checkpoint(location, step, scratch)
    _scratch_of[reader] = scratch
    return reader


def is_open_checkpoint(value: object) -> bool:
    is_of_a_format = type(value).__module__.startswith("embedckpt.formats.")
    return is_of_a_format and all(hasattr(value, name) for name in ("fingerprint", "read", "close"))


def out_of_reach(location: Location) -> RequestError:
    remedy = "workers need the same storage as this machine: mount it at the same path, or use a bucket"
    return RequestError("a worker cannot find this", file=location, remedy=remedy)


@dataclass(frozen=True, slots=True)
class Recipe:
    format: str
    #: The very checkpoint that was chosen: a folder of steps may have gained a later one since.
    location: Location
    step: int | None
    scratch: Scratch
    fingerprint: str

    @classmethod
    def of(cls, reader: Reader) -> Recipe:
        contents, scratch = reader.contents, _scratch_of.get(reader, Scratch())
        return cls(contents.format, reader.location, contents.step, scratch, reader.fingerprint)

    def open(self) -> Reader:
        format = format_named(self.format)
        with remembered_listings(self.location):
            if not self.location.exists() and not format.recognises(self.location):
                raise out_of_reach(self.location)
            reader = format.open_reader(self.location, self.step, self.scratch)
        if reader.fingerprint != self.fingerprint:
            reader.close()
            raise ConflictError(
                "a worker found another checkpoint here than the one that this job began with",
                file=self.location,
                remedy="run this again once its writer has finished, and see that workers have the same storage",
            )
        return reader
