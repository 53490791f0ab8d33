"""One large object, sent in parts. Nothing of it can be seen until it is complete."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from embedckpt.common.errors import EmbedckptError, RequestError, StorageError
from embedckpt.common.sizes import MIB
from embedckpt.storage.buckets.failures import upload_gone
from embedckpt.storage.buckets.service import ask, service_of
from embedckpt.storage.location import Location

if TYPE_CHECKING:
    from embedckpt.storage.files import Bytes

#: The least size of every part but the last.
SMALLEST_PART = 5 * MIB
MOST_PARTS = 10_000


@dataclass(frozen=True, slots=True)
class Multipart:
    location: Location
    #: Begins with a mark that the finished object carries, by which it is known as this upload's.
    id: str

    @classmethod
    def begin(cls, location: Location) -> Multipart:
        return cls(location, service_of(location).begin(location))

    def put_part(self, number: int, data: Bytes) -> str:
        """Send a part, counted from 0, and return its tag. In any order, from any process, and more than once."""
        if not 0 <= number < MOST_PARTS:
            raise RequestError("the object has too many parts", file=self.location, expected=f"at most {MOST_PARTS:,}")
        return service_of(self.location).put_part(self.location, self.id, number, bytes(data))

    def complete(self, tags: Sequence[str], *, overwrite: bool) -> bool:
        """Make the object from all its parts. False, with the parts kept, if there is another and not `overwrite`."""
        # Looking first also serves where the server ignores conditions.
        made = None if overwrite else self._made_it()
        if made is None:
            made = self._join(tags or [self.put_part(0, b"")], overwrite)
        if made and self.location.scheme == "gs":
            with suppress(EmbedckptError):
                self.abort()
        return made

    def _join(self, tags: Sequence[str], overwrite: bool) -> bool:
        try:
            if service_of(self.location).join(self.location, self.id, tags, overwrite):
                return True
        except StorageError:
            if self._made_it():
                return True
            raise
        made = self._made_it()  # the refusal may have been of a repeat, after an answer that was lost
        if made is None or (overwrite and not made):
            raise upload_gone(self.location)
        return made

    def _made_it(self) -> bool | None:
        """Whether the object is this upload's; None if there is none."""
        found = ask(self.location, lambda service: service.head(self.location.key), (404,))
        return None if found is None else found[1] == self.id.partition(":")[0]

    def abort(self) -> None:
        """Remove the parts. They may be gone already."""
        service_of(self.location).abort(self.location, self.id)

    def is_alive(self) -> bool:
        """Whether parts can still be added: it was neither completed nor aborted, and has not expired."""
        return service_of(self.location).is_alive(self.location, self.id)
