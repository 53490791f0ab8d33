"""`convert`: stream tables from a checkpoint or a store into another format or placement."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.conventions.catalog import Catalog, Source, read_metadata
from embedckpt.conventions.checkpoint_source import CheckpointSource
from embedckpt.conventions.design import design_like, design_output
from embedckpt.conventions.matching import absent_table
from embedckpt.conventions.request import Request
from embedckpt.formats.registry import SINGLE_FILE
from embedckpt.layout.agreement import agreed_table
from embedckpt.layout.layout import Layout
from embedckpt.layout.placement import Placement, PlacementOptions
from embedckpt.operations.boundary import job
from embedckpt.operations.like import Blend
from embedckpt.operations.options import Resources, SourceOptions
from embedckpt.operations.outputs import Output, write_checkpoint, write_store
from embedckpt.operations.reordering import check_reordering
from embedckpt.operations.reports import TensorFate, TransferReport
from embedckpt.operations.selection import narrowed, select_tables
from embedckpt.operations.sources import hints_of, open_source, read_layout
from embedckpt.storage.location import PathLike
from embedckpt.store.source import STORE


@job
def convert(
    source: PathLike,
    output: PathLike,
    *,
    to: str | None = None,
    table_names: Sequence[str] = (),
    table_ids: Sequence[int] = (),
    sharding: str | None = None,
    num_shards: int | None = None,
    num_devices: int | None = None,
    cores_per_device: int | None = None,
    device_kind: str | None = None,
    layout: PathLike | None = None,
    like: PathLike | None = None,
    weights_only: bool = False,
    tables_only: bool = False,
    overwrite: bool = False,
    source_options: SourceOptions | None = None,
    resources: Resources | None = None,
    dry_run: bool = False,
) -> TransferReport:
    """Write a checkpoint or a store in another format or placement, with no store in between.

    The placement is that of the arguments, over that of the `layout` file or of the source. With `like`, a
    checkpoint of the target model gives the placement, the keys and the other tensors.
    """
    options, limits = source_options or SourceOptions(), resources or Resources()
    asked = PlacementOptions(sharding, num_shards, num_devices, cores_per_device, device_kind)
    if like is not None and (layout is not None or weights_only or tables_only or replace(asked, sharding=None)):
        raise RequestError(
            "--like gives the output its whole form",
            remedy="leave out --layout, --weights-only, --tables-only and the placement options",
        )
    wanted = None if layout is None else read_layout(layout, asked)
    with open_source(source, "convert", options, limits, hints_of(options, wanted)) as opened:
        catalog = opened.catalog
        if catalog.shard is not None:
            raise RequestError(
                f"this file holds only shard {catalog.shard} of its tables",
                file=catalog.location,
                remedy="load every shard into a store, and convert that",
            )
        numbers = select_tables(catalog.tables, table_names, table_ids, catalog.location)
        is_filtered = bool(table_names or table_ids)
        if like is not None:
            cargo = narrowed(catalog, numbers, tables_only=True)
            choose = partial(Output.choose, output, to, overwrite=overwrite, dry_run=dry_run)
            return _convert_like(opened, cargo, like, sharding, choose, is_filtered, limits)
        target = Output.choose(output, to, catalog.format, overwrite, dry_run)
        # Partitions that are copied as they are need no known order.
        is_copy = target.format == catalog.format == "tf" and not asked and wanted is None
        cargo = narrowed(catalog, numbers, weights_only=weights_only, tables_only=tables_only, any_order=is_copy)
        if wanted:
            cargo = _held_to(wanted, cargo, is_filtered, weights_only)
        return convert_cargo(opened, cargo, target, asked, wanted, limits)


def convert_cargo(
    source: Source, cargo: Catalog, output: Output, asked: PlacementOptions, layout: Layout | None, resources: Resources
) -> TransferReport:
    if not cargo.holdings:
        remedy = "name its tables with --source-table KEY; `embedckpt inspect` lists the keys"
        if asked or not cargo.others:
            raise RequestError("no table was found in this checkpoint", file=cargo.location, remedy=remedy)
        cargo = replace(cargo, warnings=(*cargo.warnings, f"no table was found, so every tensor is copied; {remedy}"))
    guesses = (f"{quoted(h.table.name)} is taken for a table because {h.reason}" for h in cargo.holdings if not h.named)
    placement = _placement(cargo, output, asked, layout)
    cargo = replace(
        cargo,
        placement=placement or cargo.placement.for_tables(cargo.tables),
        assumptions=(*guesses, *cargo.assumptions),
    )
    if output.format == STORE:
        check_reordering(cargo, None)
        return write_store(source, cargo, output, resources)
    request = Request(
        output.format, cargo, partial(read_metadata, source), placement, _auto_stack(source, output, layout)
    )
    design = design_output(request)
    check_reordering(cargo, design.blueprint)
    return write_checkpoint(source, cargo, design, output, resources)


def _placement(cargo: Catalog, output: Output, asked: PlacementOptions, layout: Layout | None) -> Placement | None:
    """The output's placement, or None to keep that of the checkpoint that the tables came from."""
    if layout or asked:
        placement = (
            layout.placement.for_tables(cargo.tables) if layout else asked.reshard(cargo.placement, cargo.tables)
        )
        if output.format in SINGLE_FILE and asked and placement.sharding != "none":
            raise RequestError(
                f"{output.format} files hold tables whole and in id order",
                file=output.location,
                found=f"a request for {placement}",
                remedy="leave out the placement options, or write --to tf, orbax or store",
            )
        return placement
    own = cargo.placement.for_tables(cargo.tables)
    if STORE in (cargo.format, output.format):
        return own if output.format != "orbax" or own.sharding == "sparsecore" else Placement()
    if cargo.origin and cargo.origin.format == output.format:
        return None
    return own if own.sharding == "sparsecore" or output.format in SINGLE_FILE else Placement()


def _auto_stack(source: Source, output: Output, layout: Layout | None) -> bool:
    """Whether the target's framework chooses the stacks: for tables that have none, or another framework's."""
    catalog = source.catalog
    crosses = catalog.format != STORE and catalog.origin is not None and catalog.origin.format != output.format
    return layout is None and (catalog.placement.sharding != "sparsecore" or crosses)


def _held_to(layout: Layout, cargo: Catalog, is_filtered: bool, weights_only: bool) -> Catalog:
    """The cargo, with the hyperparameters of the output's layout. It must have that layout's tables."""
    found = {holding.table.name: holding for holding in cargo.holdings}
    for table in layout.tables:
        if table.name not in found and not is_filtered:
            raise absent_table(table, cargo.others, list(found), cargo.location)
        if (holding := found.get(table.name)) and not weights_only:
            found[table.name] = replace(
                holding, table=agreed_table(table, holding.table, holding.dtypes, True, layout.job)
            )
    if layout.placement.stacks and (unplaced := found.keys() - {table.name for table in layout.tables}):
        raise RequestError(
            f"the layout lacks table {listed(sorted(unplaced))}",
            file=cargo.location,
            remedy="add them to the layout, or choose the tables with --table-name",
        )
    return replace(cargo, holdings=tuple(found.values()))


def _convert_like(
    source: Source,
    cargo: Catalog,
    like: PathLike,
    sharding: str | None,
    choose_output: partial[Output],
    is_filtered: bool,
    resources: Resources,
) -> TransferReport:
    """`sharding` says whether the partitions of a name-based `like` are div or mod."""
    if not cargo.holdings:
        raise RequestError("no table was found", file=cargo.location, remedy="name its tables with --source-table")
    options = SourceOptions(sharding=sharding)
    with open_source(like, "convert", options, resources, hints_of(options, Layout(cargo.tables))) as model:
        output = choose_output(model.catalog.format)
        if (
            not isinstance(model, CheckpointSource)
            or output.format != model.catalog.format
            or model.catalog.shard is not None
        ):
            raise RequestError(
                "--like takes a whole checkpoint in the output's format",
                file=model.catalog.location,
                expected=output.format if output.format != STORE else "a checkpoint",
                found=model.catalog.format,
                remedy="leave out --to, or describe the output with --layout",
            )
        blend = Blend(source, cargo, model, partial=is_filtered)
        design = design_like(Request(output.format, blend.cargo, partial(read_metadata, model)), model.blueprint)
        report = write_checkpoint(blend, blend.cargo, design, output, resources)
    left_out = {tensor.key for tensor in source.catalog.others}
    fates = tuple(TensorFate(fate.key, "left_out") if fate.key in left_out else fate for fate in report.tensors)
    return replace(report, tensors=fates)
