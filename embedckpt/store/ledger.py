"""What stores and backup repositories share: immutable folders under `data/`, and one manifest that names them.

The order that makes a kill harmless: take a lease, write new folders, make them durable, swap the manifest
if it is still the one we built on, and only then delete what no manifest or lease needs.
"""

from __future__ import annotations

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import Field, replace
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from embedckpt.common.errors import ConflictError, EmbedckptError
from embedckpt.storage.location import Location
from embedckpt.storage.publish import discard_draft, make_durable_folder, replace_if, sync
from embedckpt.storage.staging import is_staging
from embedckpt.store.digests import MissingFileError
from embedckpt.store.leases import LEASES, Claim, Lease, holding_lease, live_leases, new_id, now
from embedckpt.store.manifest import seal
from embedckpt.store.segments import table_of_array

DATA = "data"
#: The name of its manifest is what tells a store from a repository.
STORE_MANIFEST = "manifest.json"
REPOSITORY_MANIFEST = "repository.json"

_POLL_SECONDS = 0.1
# Nothing under `data/` is ever deleted unless it has a name that only we would give.
_OWN_FOLDER = re.compile(r"[0-9a-f]{16}-\d+")


class Revision(Protocol):
    """A manifest: a frozen record with these fields, which every commit sets."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def commit(self) -> str: ...

    @property
    def sequence(self) -> int: ...

    @property
    def time(self) -> str: ...

    def references(self) -> Mapping[str, Collection[int] | None]:
        """Each folder that it needs, with the numbers of the entries `<number>.*` needed there; None for all."""


R = TypeVar("R", bound=Revision)
T = TypeVar("T")


def has_manifest(folder: Location, name: str) -> bool:
    """Whether a folder has, or once had, a manifest of this name."""
    return (folder / name).is_file() or (folder / f"{name}.lock").is_file()


class Ledger(ABC, Generic[R]):
    def __init__(self, folder: Location, manifest_name: str) -> None:
        self.folder = folder
        self.manifest = folder / manifest_name

    @abstractmethod
    def head_bytes(self) -> bytes:
        """The manifest as it is now."""

    @abstractmethod
    def parse(self, data: bytes) -> R: ...

    @abstractmethod
    def is_undisturbed(self, claim: Claim, base: R, latest: R) -> bool:
        """Whether work on what is claimed, done on `base`, still holds for `latest`."""

    def head(self) -> R:
        """The latest revision. Without a lease, its files may be collected at any time."""
        return self.parse(self.head_bytes())

    def is_vacant(self) -> bool:
        """Whether the folder is absent, or has nothing but what a first commit that was killed leaves."""
        name = self.manifest.name
        own = {f"{name}.lock", f"{name}.next", "lost+found"}  # the last is at the root of a new volume
        return not self.folder.is_file() and all(found in own or is_staging(found) for found in self.folder.names())

    def begin(self, first: R) -> bool:
        """Commit the first revision, unless there is a manifest already."""
        make_durable_folder(self.folder)
        return replace_if(self.manifest, None, seal(first))

    @contextmanager
    def _leased_head(self, job: str, claim: Claim | None) -> Iterator[tuple[R, Lease]]:
        while True:
            data = self.head_bytes()
            revision = self.parse(data)
            reads = tuple(revision.references())
            with holding_lease(self.folder, job, reads, claim) as lease:
                latest = self.head() if self.head_bytes() != data else revision
                # What a later revision still needs of ours cannot have been collected before the lease was seen.
                if latest.references().keys() <= set(reads):
                    yield latest, lease
                    return

    @contextmanager
    def reading(self, job: str) -> Iterator[R]:
        """The latest revision, kept from collection until the context ends."""
        with self._leased_head(job, None) as (revision, _):
            try:
                yield revision
            except MissingFileError as error:
                if error.file and self.folder.contains(Location(error.file)) and self.head().commit != revision.commit:
                    raise ConflictError(
                        "the revision that was being read has been replaced", file=self.folder, remedy="run this again"
                    ) from None
                raise

    @contextmanager
    def writing(self, job: str, claim: Claim) -> Iterator[Transaction[R]]:
        """Start a transaction. However it ends, whatever is no longer needed is then deleted."""
        try:
            with self._leased_head(job, claim) as (revision, lease):
                self.collect()  # what a killed run left may be the very space that this one needs
                yield Transaction(self, revision, lease)
        finally:
            with suppress(OSError, EmbedckptError):  # the next writer tries again
                self.collect()

    def collect(self) -> None:
        """Delete the folders and entries that neither the manifest nor a live lease needs."""
        discard_draft(self.manifest)
        home = self.folder / DATA
        folders = [name for name in home.names() if _OWN_FOLDER.fullmatch(name)]
        data = self.head_bytes()
        leases = live_leases(self.folder)
        if self.head_bytes() != data:
            return  # a lease on the revision in between may have been missed; that writer collects next
        needed = self.parse(data).references()
        read = {name for lease in leases for name in lease.reads}
        writers = tuple(lease.id for lease in leases)
        garbage = []
        for name in folders:
            if name in read or name.startswith(writers):
                continue
            if name not in needed:
                garbage.append(home / name)
            elif (numbers := needed[name]) is not None:
                entries = ((entry, table_of_array(entry)) for entry in (home / name).names())
                garbage += [home / name / entry for entry, n in entries if n is not None and n not in numbers]
        if garbage:
            sync(self.folder)  # the writer of this manifest may have been killed before it had made it durable
        for location in garbage:
            location.remove()


class Transaction(Generic[R]):
    """One writer's work: new folders, then one commit."""

    def __init__(self, ledger: Ledger[R], base: R, lease: Lease) -> None:
        self.store = ledger.folder
        #: The revision that the work builds on. Its files are kept from collection.
        self.base = base
        self._ledger = ledger
        self._lease = lease
        self._folders = 0

    def new_folder(self) -> Location:
        """The place for a new segment."""
        make_durable_folder(self.store / DATA)
        self._folders += 1
        return self.store / DATA / f"{self._lease.id}-{self._folders}"

    def commit(self, change: Callable[[R], R]) -> R:
        """Apply `change` to the latest revision and swap that in. What is claimed must not have changed."""
        ledger, claim = self._ledger, self._lease.claim or Claim(())
        while True:
            data = ledger.head_bytes()
            latest = ledger.parse(data)
            if not (self.store / LEASES).is_folder() or not ledger.is_undisturbed(claim, self.base, latest):
                raise ConflictError(
                    f"another process committed to the same {claim.subject} first",
                    file=self.store,
                    found=f"commit {latest.commit} at {latest.time}",
                    remedy="run this again, or pass --wait SECONDS",
                )
            revision = replace(change(latest), commit=new_id(), sequence=latest.sequence + 1, time=now())
            if replace_if(ledger.manifest, data, seal(revision)):
                return revision


def waiting(seconds: float, attempt: Callable[[], T]) -> T:
    """Start a job again from the new state, for up to `seconds`, for as long as it meets another writer."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except ConflictError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(_POLL_SECONDS)
