"""A checkpoint of any format and convention as a target for rows in id order."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from embedckpt.common.buffers import borrow
from embedckpt.common.dtypes import Array, numpy_dtype
from embedckpt.common.ranges import as_slice, split
from embedckpt.conventions.blueprint import Binding
from embedckpt.conventions.catalog import Part
from embedckpt.conventions.checkpoint_source import STAGING_SIZE, tensor_runs
from embedckpt.conventions.request import Design
from embedckpt.formats.base import Tensor, Writer


class CheckpointTarget:
    def __init__(self, writer: Writer, design: Design) -> None:
        self._writer = writer
        self._design = design
        self._blueprint = design.blueprint

    def write(self, part: Part, ids: range, values: Array) -> None:
        if part.table is None:
            self._writer.write(self._blueprint.saved_keys[part.name], ids.start, values)
            return
        binding = self._blueprint.tables[part.table]
        key = binding.keys[part.name]
        width = self._blueprint.tensors[key].shape[-1]
        for rows, where in tensor_runs(binding, ids):
            run = values[as_slice(where)]
            if width == part.dim and run.flags.c_contiguous:
                self._writer.write(key, rows.start * width, run)
                continue
            for piece in split(range(len(rows)), max(STAGING_SIZE // (width * values.itemsize), 1)):
                staged = borrow("rows", (len(piece), width), values.dtype)
                if width > part.dim:
                    staged[...] = binding.table.initial_value(part.name)
                staged[:, : part.dim] = run[as_slice(piece)]
                self._writer.write(key, rows[piece.start] * width, staged)

    def publish(self) -> None:
        """Write all that comes from no source, then publish."""
        for key, data in self._design.generated.items():
            self._writer.write(key, 0, np.frombuffer(data, np.uint8))
        stacked: defaultdict[tuple[str, str], list[Binding]] = defaultdict(list)
        for binding in self._blueprint.bindings:
            if binding.rows.stride is not None:
                for slot, key in binding.keys.items():
                    stacked[key, slot].append(binding)
        for (key, slot), members in stacked.items():
            self._pad(self._blueprint.tensors[key], slot, sorted(members, key=lambda member: member.rows.offset))
        self._writer.publish()

    def _pad(self, tensor: Tensor, slot: str, members: list[Binding]) -> None:
        """Fill the rows of a stack that belong to no id with the slot's initial value."""
        width, dtype = tensor.shape[-1], numpy_dtype(tensor.dtype)
        most = max(STAGING_SIZE // (width * dtype.itemsize), 1)
        stride = members[0].rows.stride or 0
        ends = [member.rows.offset for member in members[1:]] + [stride]
        for member, end in zip(members, ends, strict=True):
            padding = np.full((min(most, stride), width), member.table.initial_value(slot), dtype)
            for shard in range(member.rows.shards):
                start = member.rows.shard_start(shard)
                gaps = [range(start + len(member.rows.shard_ids(shard)), shard * stride + end)]
                if member is members[0]:
                    gaps.append(range(shard * stride, start))
                for rows in (piece for gap in gaps for piece in split(gap, most)):
                    self._writer.write(tensor.key, rows.start * width, padding[: len(rows)])
