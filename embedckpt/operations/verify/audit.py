"""Checking the files of stored arrays on threads, and saying whose rows any damage touches."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from embedckpt.analysis.tally import Tally
from embedckpt.common.errors import DamagedDataError
from embedckpt.common.ranges import as_slice, split
from embedckpt.operations.options import Resources, budget_of
from embedckpt.operations.verify.findings import Finding, damage
from embedckpt.store.digests import MissingFileError
from embedckpt.store.integrity import Fault, check_file, files_of
from embedckpt.store.inventory import Item
from embedckpt.transfer.runner import run_tasks

_IDS_AT_A_TIME = 1 << 17


@dataclass(frozen=True, slots=True)
class Subject:
    """An array, and what its rows stand for."""

    item: Item
    table: str | None
    slot: str | None
    #: The id of each row, or the array that lists them. None if its rows have no ids.
    ids: range | Item | None
    snapshots: Sequence[str] = ()

    @property
    def nbytes(self) -> int:
        return self.item.array.grid.rows.rows * self.item.array.grid.row_bytes


def audit(subjects: Sequence[Subject], resources: Resources) -> list[tuple[Subject, Fault]]:
    """Read every file of these arrays whole."""
    tasks = [(subject, file) for subject in subjects for file in files_of(subject.item)]
    faults: dict[int, Fault | None] = {}
    total = sum(subject.nbytes for subject in subjects)

    def check(number: int) -> None:
        subject, file = tasks[number]
        faults[number] = check_file(subject.item, file)
        if resources.progress:
            resources.progress(total * len(faults) // len(tasks), total)

    run_tasks(range(len(tasks)), check, budget_of(resources).threads)
    return [(tasks[number][0], fault) for number, fault in sorted(faults.items()) if fault]


def raise_if_collected(faults: Sequence[tuple[Subject, Fault]], needed: Collection[str]) -> None:
    """A reader that could take no lease may miss files that the latest revision, which has `needed`, gave up."""
    for subject, fault in faults:
        if isinstance(fault.error, MissingFileError) and subject.item.folder.name not in needed:
            raise fault.error


def finding_of(subject: Subject, fault: Fault) -> Finding:
    found = damage(fault.error, subject.table, subject.slot, subject.item.label, _ids_touched(subject, fault))
    return replace(found, snapshots=tuple(subject.snapshots))


def _ids_touched(subject: Subject, fault: Fault) -> Tally | None:
    if subject.ids is None:
        return None
    touched = Tally()
    with suppress(DamagedDataError):  # the list of ids may be what is damaged
        for rows in fault.rows():
            for some in (rows[as_slice(part)] for part in split(range(len(rows)), _IDS_AT_A_TIME)):
                if isinstance(subject.ids, range):
                    ids = subject.ids.start + subject.ids.step * np.asarray(some, np.int64)
                else:
                    subject.ids.open().read(some, ids := np.empty(len(some), np.int64))
                touched.add(ids)
        return touched
    return None
