"""The form of a batch that SparseCores take: CSR arrays for one stack of tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, quoted
from embedckpt.layout.placement import Placement
from embedckpt.layout.stacking import Stack
from embedckpt.layout.table import Table
from embedckpt.optimizers.checks import integers
from embedckpt.optimizers.csr import decode_csr
from embedckpt.optimizers.segments import Topology, could_be, find_segments
from embedckpt.store.digests import digest
from embedckpt.updates.batch_file import BatchFile
from embedckpt.updates.forms import ENTRY_BYTES, size_in_memory
from embedckpt.updates.gradients import Decoded, Gradients
from embedckpt.updates.memory import Limits

_MINIBATCHES = "num_minibatches_per_physical_sparse_core"
_POINTER_BYTES = 48


class Csr:
    name = "csr"
    arrays: tuple[str, ...] = (
        "row_pointers",
        "sorted_sample_ids",
        "sorted_token_ids",
        "sorted_gains",
        "activation_gradients",
    )
    values: tuple[str, ...] = ("num_devices", "num_sc_per_device", "enable_minibatching", _MINIBATCHES)

    def __init__(self, stack: Stack, tables: Sequence[Table], placement: Placement) -> None:
        self._stack = stack
        self._tables = tables
        self._placement = placement

    def decode(self, file: BatchFile, limits: Limits) -> tuple[dict[str, Gradients], int]:
        stack, (ends, topology) = self._stack, self._pointers(file, limits)
        pointers, _, tokens, _, activations = tensors = [file.tensor(name) for name in self.arrays]
        unpadded = sum(table.dim for table in self._tables if table.dim < stack.width)  # these are copies
        size = size_in_memory(tensors) + size_in_memory([activations]) * unpadded // stack.width
        limits.require(size + _POINTER_BYTES * pointers.size)
        # Most of a buffer is often an unused tail, and only the pointers tell how much.
        size += ENTRY_BYTES * int(find_segments(ends, tokens.size, topology).lengths.sum())
        limits.require(size)
        entries = decode_csr(
            ends,
            *(file.array(name) for name in self.arrays[1:]),
            stack_shape=(stack.rows_per_shard * topology.shards, stack.width),
            cores_per_device=topology.cores_per_device,
            num_minibatches=topology.minibatches,
            pointers=topology.pointers,
            num_devices=topology.devices,
        )
        return {name: Decoded(own) for name, own in entries.of_tables(self._tables, self._placement).items()}, size

    def contents(self, file: BatchFile, limits: Limits) -> list[object]:
        """Without gaps and tails, which hold other garbage each time that the same batch is prepared."""
        ends, topology = self._pointers(file, limits)
        segments = find_segments(ends, file.tensor("sorted_token_ids").size, topology)
        return [
            digest(np.array([segments.cores, segments.shards, segments.lengths], "<i8").tobytes()),
            file.digest(self.arrays[1:-1], segments.positions),
            file.digest(self.arrays[-1:]),
        ]

    def _pointers(self, file: BatchFile, limits: Limits) -> tuple[Array, Topology]:
        topology = self._topology(file)
        limits.require(_POINTER_BYTES * file.tensor("row_pointers").size)
        ends = integers("row_pointers", file.array("row_pointers"))
        is_assumed = _MINIBATCHES not in file and topology.pointers == "absolute"
        if is_assumed and could_be(ends, file.tensor("sorted_token_ids").size, replace(topology, minibatches=2)):
            raise RequestError(
                "row_pointers could be those of one minibatch or of several",
                tensor="row_pointers",
                remedy=f"put {_MINIBATCHES} in the batch",
            )
        return ends, topology

    def _topology(self, file: BatchFile) -> Topology:
        placement, shape = self._placement, file.tensor("row_pointers").shape
        shards, devices, cores = placement.num_shards, file.integer("num_devices"), file.integer("num_sc_per_device")
        if devices is None and len(shape) == 2:
            devices = shape[0]
        if cores is None:
            cores = placement.cores_per_device or (shards // devices if devices else None)
        if cores is None:
            raise RequestError(
                "neither the store nor the batch says how many cores a device has",
                remedy="put num_sc_per_device in the batch",
            )
        if devices is None:
            devices = shards // max(cores, 1)
        if devices * cores != shards or placement.cores_per_device not in (None, cores):
            raise RequestError(
                f"the batch was made for another topology than that of stack {quoted(self._stack.name)}",
                tensor="row_pointers",
                expected=str(placement),
                found=f"num_devices {devices:,} and num_sc_per_device {cores:,}",
                remedy="reshard the store with `embedckpt convert`, or give the batch as lookups",
            )
        minibatches, is_absolute = file.integer(_MINIBATCHES), file.flag("enable_minibatching", default=True)
        return Topology(
            devices, cores, 1 if minibatches is None else minibatches, "absolute" if is_absolute else "relative"
        )
