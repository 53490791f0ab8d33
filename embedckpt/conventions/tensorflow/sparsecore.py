"""The layouts proto of TPUEmbeddingV2, which says how its tables are stacked and dealt to SparseCores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from embedckpt.common.errors import DamagedDataError, RequestError, listed, quoted
from embedckpt.common.protos import message_classes
from embedckpt.common.ranges import round_up
from embedckpt.conventions.blueprint import Binding
from embedckpt.conventions.discovery import Candidate, qualified, table_with_slots
from embedckpt.conventions.tensorflow.mid_level import Embedding
from embedckpt.conventions.tensorflow.object_graph import parse_scalar_proto, scalar_proto
from embedckpt.formats.base import Reader, Tensor, read_whole
from embedckpt.layout.optimizers import PARAMETERS
from embedckpt.layout.placement import Placement
from embedckpt.layout.stacking import ALIGNMENT, Member, Stack, check_stack
from embedckpt.layout.table import Table

_Layouts = message_classes(
    "sparse_core_layout",
    {
        "Layouts": ["1 repeated Layout tables"],
        "Layout": [
            "1 string table_name",
            "2 string stacked_table_name",
            "3 int64 num_sparse_cores",
            "4 int64 num_partitions",
            "5 int64 total_rows_per_sparse_core_shard",
            "6 repeated int64 unsharded_shape",
            "7 repeated int64 unsharded_padded_shape",
            "8 int64 sparse_core_shard_row_offset",
            "9 int64 sparse_core_shard_rotation",
            "10 int64 per_sparse_core_batch_size",
            "11 int64 num_features",
        ],
    },
)["Layouts"]

_REMEDY = "use another checkpoint: no reading of this one is safe"


def parse_layouts(key: str, data: bytes) -> list[Any]:
    return list(parse_scalar_proto(_Layouts, key, data).tables)


def discover_stacks(
    reader: Reader, tensors: Mapping[str, Tensor], embeddings: Sequence[Embedding]
) -> tuple[list[Candidate], Placement | None]:
    """The stacked tables of these objects. The layouts are read, checked against the arrays, and never recomputed."""
    entries = [
        (embedding, entry)
        for embedding in embeddings
        if (key := embedding.layouts_key)
        for entry in parse_layouts(key, read_whole(reader, tensors[key]))
    ]
    if not entries:
        return [], None
    shards, devices = _topology([entry for _, entry in entries])
    grouped: defaultdict[tuple[str, str], list[tuple[str, Any]]] = defaultdict(list)
    for name, (embedding, entry) in zip(qualified([(e.path, t.table_name) for e, t in entries]), entries, strict=True):
        grouped[embedding.path, entry.stacked_table_name].append((name, entry))
    variables = {(e.path, name): keys for e in embeddings for name, keys in e.variables.items()}
    stacks, found = [], []
    for name, (variable, members) in zip(qualified(list(grouped)), grouped.items(), strict=True):
        if variable not in variables:
            raise DamagedDataError(f"the layouts name stack {quoted(name)}, which has no variable", remedy=_REMEDY)
        keys = variables[variable]
        stack, tables = _read_stack(name, members, shards, tensors[keys[PARAMETERS]], list(keys))
        stacks.append(stack)
        found += [(table, keys) for table in tables]
    placement = Placement("sparsecore", shards, shards // devices, tuple(stacks))
    reason = "the SparseCore layouts list it"
    found.sort(key=lambda pair: pair[0].name)
    return [Candidate(Binding(t, keys, placement.row_map(t)), "declared", reason) for t, keys in found], placement


def _topology(entries: Sequence[Any]) -> tuple[int, int]:
    topologies = {(entry.num_sparse_cores, entry.num_partitions) for entry in entries}
    shards, devices = next(iter(topologies))
    if len(topologies) > 1 or not 0 < devices <= shards or shards % devices:
        raise DamagedDataError(
            "the SparseCore layouts describe no single possible topology",
            found=", ".join(f"{cores} cores on {chips} chips" for cores, chips in sorted(topologies)),
            remedy=_REMEDY,
        )
    return shards, devices


def _read_stack(
    name: str, entries: Sequence[tuple[str, Any]], shards: int, tensor: Tensor, slots: Sequence[str]
) -> tuple[Stack, list[Table]]:
    try:
        tables, members = [], []
        for table, entry in sorted(entries, key=lambda pair: pair[1].sparse_core_shard_row_offset):
            (rows, dim), (padded_rows, width) = entry.unsharded_shape, entry.unsharded_padded_shape
            shape = [shards * entry.total_rows_per_sparse_core_shard, width]
            if list(tensor.shape) != shape:
                raise RequestError("it has another shape", expected=str(shape), found=str(list(tensor.shape)))
            tables.append(table_with_slots(table, rows, dim, slots))
            members.append(
                Member(table, padded_rows, entry.sparse_core_shard_row_offset, entry.sparse_core_shard_rotation)
            )
        stack = Stack(name, tensor.shape[0] // shards, tensor.shape[1], tuple(members))
        check_stack(stack, tables, shards)
        if sum(member.padded_rows for member in members) != tensor.shape[0]:
            raise RequestError("some of its rows belong to no table", found=f"only {listed(t.name for t in tables)}")
    except (RequestError, ValueError) as error:
        fault = error if isinstance(error, RequestError) else RequestError("a table's shape is not a matrix's")
        raise DamagedDataError(
            f"the SparseCore layouts do not fit tensor {quoted(tensor.key)}: {fault.message}",
            tensor=tensor.key,
            expected=fault.expected,
            found=fault.found,
            remedy=_REMEDY,
        ) from None
    return stack, tables


def layouts_tensor(
    key: str,
    stacks: Sequence[Stack],
    placement: Placement,
    tables: Mapping[str, Table],
    local_name: Callable[[str], str],
    former: Mapping[str, Any],
) -> tuple[Tensor, bytes]:
    """The layouts of these stacks. `former` has each table's earlier entry, whose other fields are kept."""
    entries = []
    cores = placement.cores_per_device or placement.num_shards
    for stack in stacks:
        for member in stack.members:
            table, entry = tables[member.table], _Layouts().tables.add()
            if (before := former.get(member.table)) is not None:
                entry.CopyFrom(before)
                # A chip's batch is taken to stay as it was, and is shared by its cores.
                entry.per_sparse_core_batch_size = (
                    before.per_sparse_core_batch_size * (before.num_sparse_cores // before.num_partitions) // cores
                )
            entry.table_name, entry.stacked_table_name = local_name(table.name), local_name(stack.name)
            entry.num_sparse_cores, entry.num_partitions = placement.num_shards, placement.num_shards // cores
            entry.total_rows_per_sparse_core_shard = stack.rows_per_shard
            entry.unsharded_shape[:] = table.rows, table.dim
            entry.unsharded_padded_shape[:] = member.padded_rows, round_up(stack.width, ALIGNMENT)
            entry.sparse_core_shard_row_offset, entry.sparse_core_shard_rotation = member.offset, member.rotation
            entries.append(entry)
    return scalar_proto(key, _Layouts(tables=sorted(entries, key=lambda entry: entry.table_name)))
