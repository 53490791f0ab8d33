"""`convert --like`: the source's tables in the tree, stacks and other tensors of another checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.conventions.catalog import Catalog, Holding, Part, Source
from embedckpt.conventions.checkpoint_source import CheckpointSource
from embedckpt.conventions.matching import absent_table
from embedckpt.operations.selection import readable
from embedckpt.storage.location import Location


class Blend:
    """The tables of `cargo`, which `source` gives, and all the rest from `model`.

    `model` must have been opened with the cargo's tables as the wanted ones. Unless `partial`, each of its tables
    must get new values.
    """

    def __init__(self, source: Source, cargo: Catalog, model: CheckpointSource, partial: bool) -> None:
        self._source = source
        self._model = model
        self._from_source = {table.name for table in cargo.tables}
        self.catalog = source.catalog
        where = model.catalog.location
        places = {holding.table.name: holding for holding in model.catalog.holdings}
        holdings = []
        for holding in cargo.holdings:
            if holding.table.name not in places:
                raise absent_table(holding.table, model.catalog.others, list(places), where)
            holdings.append(_in_place_of(holding, readable(places.pop(holding.table.name), where), where))
        if places and not partial:
            raise RequestError(
                f"the source has no table {listed(places)}, which this checkpoint has",
                file=where,
                remedy="to keep this checkpoint's own values for those, name the other tables with --table-name",
            )
        kept = [replace(readable(holding, where), keys={}, reason="--like has it") for holding in places.values()]
        notes = [f"the other tensors are those of {where}; the source's are left out"]
        notes += [f"table {listed(places)} keeps the values that it has in {where}"] if places else []
        self.cargo = replace(
            cargo,
            holdings=(*holdings, *kept),
            others=model.catalog.others,
            step=model.catalog.step,
            origin=model.catalog.origin,
            scratch_needed=cargo.scratch_needed + model.catalog.scratch_needed,
            assumptions=(*cargo.assumptions, *notes),
            warnings=(*cargo.warnings, *model.catalog.warnings),
        )

    def _giver(self, part: Part) -> Source:
        return self._source if part.table in self._from_source else self._model

    def files(self) -> list[Location]:
        return self._source.files() + self._model.files()

    def schedule(self, parts: Sequence[Part]) -> list[Part]:
        givers = (self._source, self._model)
        return [part for giver in givers for part in giver.schedule([p for p in parts if self._giver(p) is giver])]

    def grain(self, part: Part) -> int:
        return self._giver(part).grain(part)

    def read(self, part: Part, ids: range, out: Array) -> None:
        self._giver(part).read(part, ids, out)

    def check(self) -> None:
        self._source.check()
        self._model.check()


def _in_place_of(holding: Holding, place: Holding, where: Location) -> Holding:
    if dict(holding.dtypes) != dict(place.dtypes):
        raise RequestError(
            f"table {quoted(holding.table.name)} has other slots or dtypes here than in the source",
            file=where,
            expected=listed(f"{slot}: {dtype}" for slot, dtype in holding.dtypes.items()),
            found=listed(f"{slot}: {dtype}" for slot, dtype in place.dtypes.items()),
            remedy="use a checkpoint of a model that matches; nothing is cast or dropped unasked",
        )
    return replace(holding, table=place.table)
