"""Leases: who is using a store or a repository, what they need kept, and what they mean to replace.

Safety never rests on them, but on the manifest's conditional swap. They keep collection from deleting what
is in use, and save a writer from doing work that it could not commit.
"""

from __future__ import annotations

import errno
import platform
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime

from embedckpt.common.errors import ConflictError
from embedckpt.common.records import encode, from_json, parse_json
from embedckpt.storage.location import Location
from embedckpt.storage.locks import HeldFile, exclusive, process_id, read_if_held

LEASES = "leases"

_LEASE_NAME = re.compile(r"[0-9a-f]{16}\.json")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class Claim:
    """What a writer means to replace: tables of a store, or one shard of them, or series of a repository."""

    tables: tuple[int, ...]
    shard: int | None = None
    series: tuple[str, ...] = ()

    @property
    def subject(self) -> str:
        return "series" if self.series else "rows"

    def overlaps(self, other: Claim) -> bool:
        shards_meet = self.shard is None or other.shard in (None, self.shard)
        rows_meet = shards_meet and not set(self.tables).isdisjoint(other.tables)
        return rows_meet or not set(self.series).isdisjoint(other.series)


@dataclass(frozen=True, slots=True)
class Lease:
    #: The folders under `data/` that its holder writes have names that begin with this.
    id: str
    job: str
    host: str
    pid: int
    since: str
    #: The folders under `data/` that its holder reads.
    reads: tuple[str, ...]
    claim: Claim | None = None


def live_leases(store: Location) -> list[Lease]:
    """The leases whose holders are alive. Those of dead processes are removed."""
    leases = []
    for name in (store / LEASES).names():
        if _LEASE_NAME.fullmatch(name) and (data := read_if_held(store / LEASES / name)):
            try:
                leases.append(from_json(Lease, parse_json(data)))
            except ValueError:
                continue  # still being written: its holder relies on nothing until it has seen the manifest again
    return leases


@contextmanager
def holding_lease(store: Location, job: str, reads: tuple[str, ...], claim: Claim | None) -> Iterator[Lease]:
    """Hold a lease. A reader that cannot write one, on read-only media or a full disk, goes without."""
    lease = Lease(new_id(), job, platform.node(), process_id(), now(), reads, claim)
    held = None
    try:
        try:
            (store / LEASES).make_folder()
            with exclusive(store / LEASES / "lock") if claim else nullcontext():
                _refuse_overlap(store, claim)
                held = HeldFile(store / LEASES / f"{lease.id}.json", encode(lease))
        except OSError as error:
            if claim or error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT):
                raise
        yield lease
    finally:
        if held:
            held.release()


def _refuse_overlap(store: Location, claim: Claim | None) -> None:
    for other in live_leases(store):
        if claim and other.claim and claim.overlaps(other.claim):
            raise ConflictError(
                f"another process is writing the same {claim.subject}",
                file=store,
                found=f"`{other.job}`, process {other.pid} on {other.host}, since {other.since}",
                remedy="try again when it has finished, or pass --wait SECONDS",
            )
