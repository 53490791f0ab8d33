"""`configure`: make an empty store with a layout."""

from __future__ import annotations

from dataclasses import dataclass, replace

from embedckpt.common.errors import RequestError, quoted
from embedckpt.conventions.catalog import Catalog, Holding
from embedckpt.layout.files import format_toml
from embedckpt.layout.layout import Layout
from embedckpt.layout.placement import PlacementOptions
from embedckpt.layout.table import Table
from embedckpt.operations.boundary import job
from embedckpt.operations.options import Resources, SourceOptions
from embedckpt.operations.reports import PlacementSummary, summarise_placement
from embedckpt.operations.selection import readable
from embedckpt.operations.sources import hints_of, open_source, read_layout
from embedckpt.storage.location import Location, PathLike
from embedckpt.store import revisions


@dataclass(frozen=True, slots=True)
class ConfiguredTable:
    name: str
    table_id: int
    rows: int
    dim: int
    optimizer: str
    slots: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ConfigureReport:
    """What `configure` did, or with `dry_run` would do."""

    store: str
    dry_run: bool
    #: False if the store was there already with this layout, and in a dry run.
    created: bool
    commit: str | None
    placement: PlacementSummary
    tables: tuple[ConfiguredTable, ...]
    #: The layout as TOML.
    layout: str
    assumptions: tuple[str, ...]
    warnings: tuple[str, ...]


@job
def configure(
    store: PathLike,
    *,
    layout: PathLike | None = None,
    from_checkpoint: PathLike | None = None,
    sharding: str | None = None,
    num_shards: int | None = None,
    num_devices: int | None = None,
    cores_per_device: int | None = None,
    device_kind: str | None = None,
    source_options: SourceOptions | None = None,
    dry_run: bool = False,
) -> ConfigureReport:
    """Make an empty store from a `layout` file, or from the tables of a checkpoint.

    The placement arguments override the layout's. Configuring a store again with its own layout does nothing.
    """
    location = Location.parse(store)
    options = PlacementOptions(sharding, num_shards, num_devices, cores_per_device, device_kind)
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    if layout is not None and from_checkpoint is None:
        if source_options not in (None, SourceOptions()):
            raise RequestError("the source options describe a checkpoint", remedy="use them with --from, or at `load`")
        chosen = read_layout(layout, options)
    elif from_checkpoint is not None and layout is None:
        reading = source_options or SourceOptions()
        hints = hints_of(reading)
        with open_source(from_checkpoint, "configure", reading, Resources(), hints) as source:
            catalog = source.catalog
        chosen = replace(_layout_of(catalog, options), job=hints.job)
        assumptions, warnings = _assumptions(catalog, options), catalog.warnings
    else:
        raise RequestError("a store is configured from one layout", remedy="pass either --layout or --from")
    manifest, created = (
        (revisions.existing_store(location, chosen), False) if dry_run else revisions.create(location, chosen)
    )
    return ConfigureReport(
        store=str(location),
        dry_run=dry_run,
        created=created,
        commit=manifest.commit if manifest else None,
        placement=summarise_placement(chosen.placement),
        tables=tuple(
            ConfiguredTable(t.name, i, t.rows, t.dim, t.optimizer, t.slots) for i, t in enumerate(chosen.tables)
        ),
        layout=format_toml(chosen),
        assumptions=assumptions,
        warnings=warnings,
    )


def _layout_of(catalog: Catalog, options: PlacementOptions) -> Layout:
    if not catalog.holdings:
        raise RequestError(
            "no table was found in this checkpoint",
            file=catalog.location,
            remedy="name its tables with --source-table KEY; `embedckpt inspect` lists the keys",
        )
    tables = tuple(_table_of(holding, catalog) for holding in catalog.holdings)
    return Layout(tables, options.reshard(catalog.placement, tables))


def _table_of(holding: Holding, catalog: Catalog) -> Table:
    """The table, with its keys wherever its name alone would not find them again."""
    if catalog.format == "store":
        return holding.table
    table = readable(holding, catalog.location, any_order=True).table
    return table if holding.found_by_name else replace(table, keys=dict(holding.keys))


def _assumptions(catalog: Catalog, options: PlacementOptions) -> tuple[str, ...]:
    notes = [f"{quoted(h.table.name)} is taken for a table because {h.reason}" for h in catalog.holdings]
    if options.sharding is None and not all(holding.order_known for holding in catalog.holdings):
        notes.append(
            "the store is div; the checkpoint's partitions may be div or mod, so `load` needs --source-sharding"
        )
    return (*notes, *catalog.assumptions)
