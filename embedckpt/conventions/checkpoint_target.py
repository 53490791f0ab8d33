"""A checkpoint of any format and convention as a target for rows in id order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from embedckpt.common.buffers import borrow
from embedckpt.common.dtypes import Array, numpy_dtype
from embedckpt.common.ranges import as_slice, split
from embedckpt.conventions.blueprint import Binding, Blueprint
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
            self._writer.write(key, 0, np.frombuffer(data, numpy_dtype(self._blueprint.tensors[key].dtype)))
        for binding, slot, gaps in stack_gaps(self._blueprint):
            self._pad(self._blueprint.tensors[binding.keys[slot]], gaps, binding.table.initial_value(slot))
        self._writer.publish()

    def _pad(self, tensor: Tensor, gaps: list[range], value: float) -> None:
        width, dtype = tensor.shape[-1], numpy_dtype(tensor.dtype)
        most = max(STAGING_SIZE // (width * dtype.itemsize), 1)
        padding = np.full((min(most, max(map(len, gaps), default=0)), width), value, dtype)
        for rows in (piece for gap in gaps for piece in split(gap, most)):
            self._writer.write(tensor.key, rows.start * width, padding[: len(rows)])


def stack_gaps(blueprint: Blueprint) -> Iterator[tuple[Binding, str, list[range]]]:
    """The rows of each stack that belong to no id, ascending, with the table and the slot that they pad."""
    stacked: defaultdict[str, list[tuple[Binding, str]]] = defaultdict(list)
    for binding in sorted(blueprint.bindings, key=lambda binding: binding.rows.offset):
        if binding.rows.stride is not None:
            for slot, key in binding.keys.items():
                stacked[key].append((binding, slot))
    for members in stacked.values():
        first = members[0][0]
        stride = first.rows.stride or 0
        ends = [member.rows.offset for member, _ in members[1:]] + [stride]
        for (member, slot), end in zip(members, ends, strict=True):
            gaps = []
            for shard in range(member.rows.shards):
                start = member.rows.shard_start(shard)
                if member is first:
                    gaps.append(range(shard * stride, start))
                gaps.append(range(start + len(member.rows.shard_ids(shard)), shard * stride + end))
            yield member, slot, [gap for gap in gaps if gap]
