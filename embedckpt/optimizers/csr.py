"""The CSR-wrapped COO buffers that TensorFlow and JAX feed to SparseCores, decoded and checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, listed
from embedckpt.layout.placement import Placement
from embedckpt.layout.table import Table
from embedckpt.optimizers.checks import Namer, element, integers, reals, require_below, require_finite, wrong_shape
from embedckpt.optimizers.gradients import RowGradients, group_by_row
from embedckpt.optimizers.segments import Topology, concatenated_devices, find_segments


@dataclass(frozen=True, slots=True, eq=False)
class CsrEntries:
    """Entry i adds `gains[i] * activation_gradients[samples[i]]` to row `rows_in_shard[i]` of shard `shards[i]`."""

    num_shards: int
    rows_per_shard: int
    shards: Array
    rows_in_shard: Array
    samples: Array
    gains: Array
    #: [samples of all devices, padded width]
    activation_gradients: Array
    #: Where each entry was in the id buffers, flattened, and the shape that they had.
    positions: Array
    buffer_shape: tuple[int, ...]

    def where(self, entry: int) -> str:
        """The element that holds an entry's id, such as `sorted_token_ids[1, 40]`."""
        return element("sorted_token_ids", self.buffer_shape, int(self.positions[entry]))

    def of_stack(self) -> RowGradients:
        """The gradients by row of the stack's one array, which holds its shards one after another."""
        rows = self.shards * np.int64(self.rows_per_shard)
        rows += self.rows_in_shard
        return group_by_row(rows, self.samples, self.gains, self.activation_gradients)

    def of_tables(self, tables: Sequence[Table], placement: Placement) -> dict[str, RowGradients]:
        """The gradients by id, without padded columns, for each of the `tables` that make up the stack.

        An entry that is in none of them is in padding, and is refused.
        """
        gradients = {}
        placed = np.zeros(len(self.shards), bool)
        for table in tables:
            row_map = placement.row_map(table)
            ids = (self.rows_in_shard.astype(np.int64) - row_map.offset) * self.num_shards
            ids += (self.shards - row_map.rotation) % self.num_shards
            own = (ids >= 0) & (ids < table.rows)
            placed |= own
            gradients[table.name] = group_by_row(
                ids[own], self.samples[own], self.gains[own], self.activation_gradients[:, : table.dim]
            )
        if not placed.all():
            entry = int(placed.argmin())
            raise RequestError(
                f"{self.where(entry)} is in padding",
                tensor="sorted_token_ids",
                expected=f"a row of {listed(table.name for table in tables)}",
                found=f"row {self.rows_in_shard[entry]:,} of shard {self.shards[entry]:,}",
                remedy="check that the batch was made for these tables, stacked in this order",
            )
        return gradients


def decode_csr(
    row_pointers: ArrayLike,
    sorted_sample_ids: ArrayLike,
    sorted_token_ids: ArrayLike,
    sorted_gains: ArrayLike,
    activation_gradients: ArrayLike,
    *,
    stack_shape: tuple[int, int],
    cores_per_device: int,
    num_minibatches: int = 1,
    pointers: str = "absolute",
    num_devices: int | None = None,
) -> CsrEntries:
    """The entries of a batch for a stack of `stack_shape`: the padded rows of all shards, and the padded width.

    Each array holds all devices, on a leading axis or concatenated. Without `num_devices`, the arrays tell.
    """
    ends = integers("row_pointers", row_pointers)
    samples = integers("sorted_sample_ids", sorted_sample_ids)
    tokens = integers("sorted_token_ids", sorted_token_ids)
    with np.errstate(invalid="ignore"):  # an uninitialised tail can hold anything
        gains = reals("sorted_gains", sorted_gains)
    activations = reals("activation_gradients", activation_gradients)
    for name, values in (("sorted_sample_ids", samples), ("sorted_gains", gains)):
        if values.shape != tokens.shape:
            raise wrong_shape(name, values, f"{list(tokens.shape)}, as sorted_token_ids")

    arrays = (("row_pointers", ends, 1), ("sorted_token_ids", tokens, 1), ("activation_gradients", activations, 2))
    topology = Topology(1, cores_per_device, num_minibatches, pointers)
    if num_devices is None:
        num_devices = next((len(values) for _, values, rank in arrays if values.ndim == rank + 1), None)
    if num_devices is None:
        num_devices = concatenated_devices(ends, tokens.size, topology)
    topology = replace(topology, devices=num_devices)
    for name, values, rank in arrays:
        if values.ndim != rank and (values.ndim != rank + 1 or len(values) != num_devices):
            axes = "one axis" if rank == 1 else "two axes"
            raise wrong_shape(name, values, f"{axes}, alone or after an axis of {num_devices:,} for the devices")
    rows_per_shard, samples_per_core = _shares(stack_shape, activations, topology)

    segments = find_segments(ends, tokens.size, topology)
    lengths, positions, shape = segments.lengths, segments.positions(range(tokens.size)), tokens.shape
    tokens, samples, gains = tokens.take(positions), samples.take(positions), gains.take(positions)
    for name, ids, limit, what in (
        ("sorted_token_ids", tokens, rows_per_shard, "rows in a shard"),
        ("sorted_sample_ids", samples, samples_per_core, "samples of a core"),
    ):
        require_below(name, ids, limit, what, _namer(name, shape, positions))
    require_finite("sorted_gains", gains, _namer("sorted_gains", shape, positions))
    require_finite("activation_gradients", activations)

    activations = activations.reshape(-1, stack_shape[1])
    index_type = np.int32 if max(rows_per_shard, len(activations)) < 1 << 31 else np.int64
    samples = samples.astype(index_type, copy=False)
    samples += np.repeat((segments.cores * samples_per_core).astype(index_type), lengths)
    shards = np.repeat(segments.shards.astype(np.int32), lengths)
    tokens = tokens.astype(index_type, copy=False)
    return CsrEntries(topology.shards, rows_per_shard, shards, tokens, samples, gains, activations, positions, shape)


def _shares(stack_shape: tuple[int, int], activations: Array, topology: Topology) -> tuple[int, int]:
    """The rows in a shard, and the samples of a core."""
    rows, width = stack_shape
    if rows % topology.shards:
        raise RequestError(
            f"the table cannot be shared equally by {topology}",
            expected=f"a multiple of {topology.shards:,} rows",
            found=f"{rows:,}",
            remedy="give the whole padded stack, and check the cores per device",
        )
    if activations.shape[-1] != width or activations.size // width % topology.shards:
        expected = f"equally many rows for each of {topology}, and the table's {width:,} columns"
        raise wrong_shape("activation_gradients", activations, expected)
    return rows // topology.shards, activations.size // width // topology.shards


def _namer(name: str, shape: tuple[int, ...], positions: Array) -> Namer:
    return lambda entry: element(name, shape, int(positions[entry]))
