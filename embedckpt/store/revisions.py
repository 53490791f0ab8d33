"""Creating a store, reading a revision of it, and committing the next.

The order that makes a kill harmless: take a lease, write new folders, make them durable, swap the manifest
if it is still the one we built on, and only then delete what no manifest or lease needs.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from embedckpt.common.errors import ConflictError, DamagedDataError, EmbedckptError, RequestError
from embedckpt.common.records import encode
from embedckpt.layout.layout import Layout
from embedckpt.storage.location import Location
from embedckpt.storage.publish import is_staging, make_durable_folder, read_current, replace_if
from embedckpt.store.digests import MAX_METADATA_SIZE, REMEDY, MissingFileError, digest
from embedckpt.store.leases import LEASES, Claim, Lease, holding_lease, live_leases, new_id, now
from embedckpt.store.manifest import FORMAT, FORMAT_VERSION, SEAL, Manifest, parse_manifest, seal
from embedckpt.store.segments import table_of_array

T = TypeVar("T")

MANIFEST = "manifest.json"
DATA = "data"

_OWN_NAMES = {MANIFEST, f"{MANIFEST}.lock", f"{MANIFEST}.next", DATA, LEASES}
_POLL_SECONDS = 0.1


def is_store(location: Location) -> bool:
    """Whether this is a store, sound or damaged."""
    if (location / f"{MANIFEST}.lock").is_file() or (location / LEASES / "lock").is_file():
        return (location / MANIFEST).is_file() or bool((location / DATA).names())
    return (location / MANIFEST).is_file() and read_current(location / MANIFEST, len(SEAL)) == SEAL


def first_manifest(layout: Layout) -> Manifest:
    return Manifest(FORMAT, FORMAT_VERSION, (), new_id(), 0, now(), digest(encode(layout)), layout)


def existing_store(store: Location, layout: Layout) -> Manifest | None:
    """The store that has this layout already, or None if there is room for one. Anything else is refused."""
    if is_store(store):
        manifest = head(store)
        if digest(encode(layout)) in (manifest.configured, digest(encode(manifest.layout))):
            return manifest
        raise RequestError(
            "this store is configured already, with another layout",
            file=store,
            remedy="configure a new store; `embedckpt inspect` shows the layout of this one",
        )
    if store.is_file() or any(name not in _OWN_NAMES and not is_staging(name) for name in store.names()):
        raise RequestError("something that is not a store is in the way", file=store, remedy="name a new folder")
    return None


def create(store: Location, layout: Layout) -> tuple[Manifest, bool]:
    """Make a store, unless it is there with this layout. Also says whether it was made now."""
    while (manifest := existing_store(store, layout)) is None:
        make_durable_folder(store)
        manifest = first_manifest(layout)
        if replace_if(store / MANIFEST, None, seal(manifest)):
            return manifest, True
        if not is_store(store):
            raise RequestError("something that is not a store is in the way", file=store, remedy="name a new folder")
    return manifest, False


def _head_bytes(store: Location) -> bytes:
    if not is_store(store):
        raise RequestError(
            "this is not a configured store" if store.exists() else "there is no store here: it is not configured",
            file=store,
            remedy="run `embedckpt configure` first",
        )
    data = read_current(store / MANIFEST, MAX_METADATA_SIZE)
    if data is None:
        raise DamagedDataError("the store's manifest is missing", file=store / MANIFEST, remedy=REMEDY)
    return data


def head(store: Location) -> Manifest:
    """The latest revision. Without a lease, its files may be collected at any time."""
    return parse_manifest(store / MANIFEST, _head_bytes(store))


@contextmanager
def _leased_head(store: Location, job: str, claim: Claim | None) -> Iterator[tuple[Manifest, Lease]]:
    while True:
        manifest = head(store)
        reads = tuple(manifest.references())
        with holding_lease(store, job, reads, claim) as lease:
            latest = head(store) if _head_bytes(store) != seal(manifest) else manifest
            # What a later revision still needs of ours cannot have been collected before the lease was seen.
            if latest.references().keys() <= set(reads):
                yield latest, lease
                return


@contextmanager
def reading(store: Location, job: str) -> Iterator[Manifest]:
    """The latest revision, kept from collection until the context ends."""
    with _leased_head(store, job, None) as (manifest, _):
        try:
            yield manifest
        except MissingFileError as error:
            if error.file and store.contains(Location(error.file)) and head(store).commit != manifest.commit:
                raise ConflictError(
                    "the revision that was being read has been replaced", file=store, remedy="run this again"
                ) from None
            raise


class Transaction:
    """One writer's work on a store: new folders, then one commit."""

    def __init__(self, store: Location, base: Manifest, lease: Lease) -> None:
        self.store = store
        #: The revision that the work builds on. Its files are kept from collection.
        self.base = base
        self._lease = lease
        self._folders = 0

    def new_folder(self) -> Location:
        """The place for a new segment."""
        make_durable_folder(self.store / DATA)
        self._folders += 1
        return self.store / DATA / f"{self._lease.id}-{self._folders}"

    def commit(self, change: Callable[[Manifest], Manifest]) -> Manifest:
        """Apply `change` to the latest revision and swap that in. The claimed rows must not have changed."""
        while True:
            data = _head_bytes(self.store)
            latest = parse_manifest(self.store / MANIFEST, data)
            self._check_claim(latest)
            manifest = replace(change(latest), commit=new_id(), sequence=latest.sequence + 1, time=now())
            if replace_if(self.store / MANIFEST, data, seal(manifest)):
                return manifest

    def _check_claim(self, latest: Manifest) -> None:
        claim = self._lease.claim or Claim(())
        is_same_store = latest.configured == self.base.configured and (self.store / LEASES).is_folder()
        known = {segment.name for segment in self.base.segments}
        if not is_same_store or any(
            segment.name not in known for table in claim.tables for segment in latest.segments_of(table, claim.shard)
        ):
            raise ConflictError(
                "another process committed to the same rows first",
                file=self.store,
                found=f"commit {latest.commit} at {latest.time}",
                remedy="run this again, or pass --wait SECONDS",
            )


@contextmanager
def writing(store: Location, job: str, claim: Claim, planned_on: Manifest) -> Iterator[Transaction]:
    """Start a transaction. However it ends, whatever is no longer needed is then deleted.

    `planned_on` is the revision whose layout gave the claim its table ids.
    """
    try:
        with _leased_head(store, job, claim) as (manifest, lease):
            if manifest.configured != planned_on.configured:
                raise ConflictError("the store was replaced by another", file=store, remedy="run this again")
            collect(store)  # what a killed run left may be the very space that this one needs
            yield Transaction(store, manifest, lease)
    finally:
        with suppress(OSError, EmbedckptError):  # the next writer tries again
            collect(store)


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


def collect(store: Location) -> None:
    """Delete the folders and arrays that neither the manifest nor a live lease needs."""
    folders = (store / DATA).names()
    data = _head_bytes(store)
    leases = live_leases(store)
    if _head_bytes(store) != data:
        return  # a lease on the revision in between may have been missed; that writer collects next
    needed = parse_manifest(store / MANIFEST, data).references()
    read = {name for lease in leases for name in lease.reads}
    writers = tuple(lease.id for lease in leases)
    for name in folders:
        if name in read or name.startswith(writers):
            continue
        if name not in needed:
            (store / DATA / name).remove()
        elif (tables := needed[name]) is not None:
            for array in (store / DATA / name).names():
                if (table := table_of_array(array)) is not None and table not in tables:
                    (store / DATA / name / array).remove()
