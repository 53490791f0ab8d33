"""New segments of a store as a target."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.conventions.catalog import Catalog, Part
from embedckpt.layout.hyperparameters import MULTIPLY_LINEAR
from embedckpt.layout.layout import Layout
from embedckpt.layout.rowmap import RowMap
from embedckpt.layout.table import Table
from embedckpt.storage.files import write_file
from embedckpt.storage.location import Location
from embedckpt.storage.publish import publish, sync_tree
from embedckpt.storage.staging import Staging, is_staging
from embedckpt.store.array_writer import ArrayWriter
from embedckpt.store.grid import Grid
from embedckpt.store.leases import LEASES
from embedckpt.store.manifest import Extras, Manifest, Provenance, Segment, seal
from embedckpt.store.once import after_load
from embedckpt.store.revisions import DATA, MANIFEST, first_manifest, is_store
from embedckpt.store.segments import ExtrasIndex, SegmentIndex, StoredTable, StoredTensor, array_name, finish_folder


class StoreLoad:
    """What loading `cargo` adds to a store. Pure until `start` is called.

    The cargo's tables must agree with the layout. Its other tensors and origin replace the store's only if
    `with_extras` is set. `extras_source` says where they are from, if that is not `source`.
    """

    def __init__(
        self,
        base: Manifest,
        cargo: Catalog,
        source: Provenance,
        with_extras: bool,
        extras_source: Provenance | None = None,
    ) -> None:
        self._cargo = cargo
        self._source = source
        self._extras = (extras_source or source) if with_extras else None
        self._base = self._refined(base)
        self._writers: dict[tuple[str | None, str], ArrayWriter] = {}

    def _refined(self, manifest: Manifest) -> Manifest:
        """The manifest with what only a checkpoint can tell: a tiny table's true rows, and what linears mean."""
        tables = list(manifest.layout.tables)
        for found in self._cargo.tables:
            number = manifest.table_ids[found.name]
            others = [s for s in manifest.segments_of(number) if self._cargo.shard not in (None, s.shard)]
            if found.rows != tables[number].rows and manifest.accumulator(number).pieces:
                raise RequestError(
                    f"the accumulator of table {quoted(found.name)} holds gradients for another number of rows",
                    remedy="take them first, with `embedckpt accumulator take`",
                )
            tables[number] = _refined_table(tables[number], found, is_partly_kept=bool(others))
        return replace(manifest, layout=replace(manifest.layout, tables=tuple(tables)))

    def grid(self, part: Part, file_size: int) -> Grid:
        """The files of a part, each of which must be written as one window."""
        is_whole_table = part.table is not None and self._cargo.shard is None
        rows = self._base.row_map(self._base.table_ids[part.table or ""]) if is_whole_table else RowMap(len(part.ids))
        return Grid.plan(rows, part.dim, part.dtype, file_size)

    def start(self, new_folder: Callable[[], Location], file_size: int) -> None:
        self._folder, self._extras_folder = new_folder(), new_folder()
        for holding in self._cargo.holdings:
            number = self._base.table_ids[holding.table.name]
            for position, slot in enumerate(holding.dtypes):
                self._add(holding.part(slot), self._folder / array_name(number, slot, position), file_size)
        for position, tensor in enumerate(self._cargo.others):
            if tensor.nbytes:
                self._add(Part.of(tensor), self._extras_folder / f"other{position}", file_size)

    def _add(self, part: Part, folder: Location, file_size: int) -> None:
        self._writers[part.table, part.name] = ArrayWriter(folder, self.grid(part, file_size))

    def write(self, part: Part, ids: range, values: Array) -> None:
        self._writers[part.table, part.name].write(part.ids.index(ids[0]), values)

    def finish(self) -> Callable[[Manifest], Manifest]:
        """Make all that was written durable. Returns the change that adds it to a manifest."""
        cargo = self._cargo
        arrays = {key: writer.finish() for key, writer in self._writers.items()}
        tables = tuple(
            StoredTable(self._base.table_ids[h.table.name], {s: arrays[h.table.name, s] for s in h.dtypes}, h.lineage)
            for h in cargo.holdings
        )
        index_digest = finish_folder(self._folder, SegmentIndex(tables))
        numbers = tuple(table.id for table in tables)
        segment = Segment(self._folder.name, index_digest, "rows", numbers, self._source, cargo.shard)
        extras = None
        if self._extras:
            others = tuple(StoredTensor(tensor, arrays.get((None, tensor.key))) for tensor in cargo.others)
            index_digest = finish_folder(self._extras_folder, ExtrasIndex(others, cargo.origin))
            extras = Extras(self._extras_folder.name, index_digest, self._extras)

        def change(latest: Manifest) -> Manifest:
            loaded = after_load(self._refined(latest).with_segment(segment), segment)
            return replace(loaded, extras=extras or latest.extras)

        return change


def _refined_table(table: Table, found: Table, is_partly_kept: bool) -> Table:
    if found.rows != table.rows and is_partly_kept:
        raise RequestError(
            f"the other shards of table {quoted(table.name)} were loaded with another number of rows",
            expected=f"{table.rows:,}",
            found=f"{found.rows:,}",
            remedy="load the whole table at once",
        )
    if table.slots != found.slots and is_partly_kept:
        raise RequestError(
            f"the other shards of table {quoted(table.name)} were loaded with other slots",
            remedy="load the whole table at once",
        )
    # A layout that is an EmbeddingSpecProto may have left the optimizer to the checkpoint.
    table = replace(table, optimizer=found.optimizer, custom_slots=found.custom_slots)
    mode = {name: value for name, value in found.hyperparameters.items() if name == MULTIPLY_LINEAR}
    return replace(table, rows=found.rows, hyperparameters={**mode, **table.hyperparameters})


def refuse_existing(output: Location, overwrite: bool) -> None:
    """A new store takes the place of the whole folder, so nothing else may be in it, or be using it."""
    if output.contains(Location(".")):
        raise RequestError("a store cannot replace the working folder", file=output, remedy="name a new folder")
    names = [name for name in output.names() if not is_staging(name)]
    if output.is_file() or names:
        if not is_store(output):
            raise RequestError("something that is not a store is in the way", file=output, remedy="name a new folder")
        if not overwrite:
            raise RequestError("the output exists", file=output, remedy="choose another output, or pass --overwrite")
        if foreign := [name for name in names if name not in (DATA, LEASES) and not name.startswith(MANIFEST)]:
            raise RequestError(
                "the store's folder has other files too, which replacing it would remove",
                file=output,
                found=listed(foreign),
                remedy="move them out, or name a new folder",
            )


class NewStore:
    """A whole store as an output: built out of sight, and published by one rename."""

    def __init__(self, layout: Layout, cargo: Catalog, source: Provenance) -> None:
        self.manifest = first_manifest(layout)
        self.load = StoreLoad(self.manifest, cargo, source, with_extras=cargo.shard in (None, 0))

    @contextmanager
    def building(self, output: Location, overwrite: bool, file_size: int) -> Iterator[StoreLoad]:
        """Give the target to write to. The store is published if the context ends without an error."""
        refuse_existing(output, overwrite)
        output = output.resolved()
        with Staging(output, beside=True) as staging:
            store = staging.folder / "store"
            folders = (store / DATA / f"{self.manifest.commit}-{number}" for number in (1, 2))
            self.load.start(lambda: next(folders), file_size)
            yield self.load
            write_file(store / MANIFEST, seal(self.load.finish()(self.manifest)))
            write_file(store / f"{MANIFEST}.lock", b"")
            sync_tree(store)
            refuse_existing(output, overwrite)
            publish(store, output, overwrite=output.is_folder())
