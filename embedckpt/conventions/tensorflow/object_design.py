"""Designing an object-based (TF2) checkpoint: plain tables or SparseCore stacks, and a graph to match."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.conventions.blueprint import Binding, Blueprint
from embedckpt.conventions.catalog import Holding
from embedckpt.conventions.request import Design, Request
from embedckpt.conventions.row_order import NAME_BASED
from embedckpt.conventions.stacks import bind_stack, kept_placement, regrouping_warnings
from embedckpt.conventions.tensorflow.mid_level import LAYOUTS, VARIABLES, find_embeddings
from embedckpt.conventions.tensorflow.object_based import MID_LEVEL, OBJECT_BASED, SPARSECORE
from embedckpt.conventions.tensorflow.object_graph import OBJECT_GRAPH_KEY, VALUE_SUFFIX, ObjectGraph, variable_key
from embedckpt.conventions.tensorflow.sparsecore import layouts_tensor, parse_layouts
from embedckpt.formats.base import Contents, Tensor
from embedckpt.formats.boxes import partition_slices
from embedckpt.layout.autostack import Usage, tensorflow_groups
from embedckpt.layout.optimizers import PARAMETERS
from embedckpt.layout.placement import Placement, sparsecore
from embedckpt.layout.rowmap import RowMap
from embedckpt.layout.stacking import Stack

_USUAL_OWNER = "embedding"


def design(request: Request) -> Design:
    return _Designer(request).design()


class _Designer:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._origin = request.origin if request.origin and request.origin.convention != NAME_BASED else None
        self._graph = ObjectGraph(request.read_metadata(OBJECT_GRAPH_KEY) if self._origin else None)
        self._embeddings = find_embeddings(self._graph, self._origin.tensors) if self._origin else []
        self._owners = {keys[PARAMETERS]: e.path for e in self._embeddings for keys in e.variables.values()}
        self._holdings = {holding.table.name: holding for holding in request.cargo.holdings}
        self._bindings: dict[str, Binding] = {}
        self._tensors: list[Tensor] = request.carried()
        self._generated: dict[str, bytes] = {}
        #: Embedding object -> table or stack -> slot -> key.
        self._variables: defaultdict[str, dict[str, Mapping[str, str]]] = defaultdict(dict)
        self._assumptions: list[str] = []
        self._warnings: list[str] = []

    def design(self) -> Design:
        request, former = self._request, self._former_layouts()
        placement = request.placement or (kept_placement(request) if self._origin else Placement())
        warnings: tuple[str, ...] = ()
        if placement.sharding == "sparsecore":
            placement, warnings = self._stacked(placement, former)
            self._add_stacks(placement, former)
        for holding in request.cargo.holdings:
            if holding.table.name not in placement.members:
                self._add_plain(holding, placement)
        self._add_graph(placement)
        attributes = request.origin.contents.attributes if request.origin else {}
        blueprint = Blueprint(
            SPARSECORE if placement.stacks else MID_LEVEL if self._variables else OBJECT_BASED,
            Contents("tf", tuple(self._tensors), request.cargo.step, attributes),
            tuple(self._bindings[name] for name in self._holdings),
            placement,
            tuple(self._generated),
        )
        return Design(blueprint, self._generated, tuple(self._assumptions), (*warnings, *self._warnings))

    def _before(self, table: str) -> Binding | None:
        return self._origin.tables.get(self._request.former_name(table)) if self._origin else None

    def _owner(self, table: str) -> str:
        """The path of the embedding object that holds a table, or is to."""
        before = self._before(table)
        if before and before.keys[PARAMETERS] in self._owners:
            return self._owners[before.keys[PARAMETERS]]
        return self._embeddings[0].path if len(self._embeddings) == 1 else self._new_owner

    @cached_property
    def _new_owner(self) -> str:
        leaving = {key for binding in self._origin.bindings for key in binding.keys.values()} if self._origin else ()
        path = _USUAL_OWNER
        while self._graph.has_values_at(path, ignoring=leaving):
            path = f"tpu_{path}"
        self._assumptions.append(f"the model saves its tables as tf.train.Checkpoint({path}=<a TPUEmbedding>)")
        return path

    def _local_name(self, owner: str, name: str) -> str:
        """A name without the owner that set it apart from another object's table."""
        return name.removeprefix(f"{owner}/") if len(self._embeddings) > 1 else name

    def _key(self, owner: str, name: str, slot: str) -> str:
        local = self._local_name(owner, name)
        return variable_key(owner, local if slot == PARAMETERS else f"{local}/{slot}")

    def _add_plain(self, holding: Holding, placement: Placement) -> None:
        table, before = holding.table, self._before(holding.table.name)
        keeps_form = self._request.placement is None or placement.sharding == "sparsecore"
        if before and keeps_form and before.keys[PARAMETERS] not in self._owners:
            # An ordinary variable, of a Keras model for instance, stays where its model looks for it.
            keys = self._ordinary_keys(holding, before)
        else:
            owner = self._owner(table.name)
            keys = {slot: self._key(owner, table.name, slot) for slot in holding.dtypes}
            self._variables[owner][self._local_name(owner, table.name)] = keys
        shards = placement.num_shards if placement.sharding == "div" else 1
        rows = RowMap(table.rows, min(table.rows, before.rows.shards if before and keeps_form else shards))
        self._bindings[table.name] = Binding(table, keys, rows, lineage=holding.lineage)
        for slot, dtype in holding.dtypes.items():
            saved = self._origin.tensors.get(keys[slot]) if self._origin and keeps_form else None
            shape = (table.rows, table.dim)
            slices = saved.slices if saved and saved.shape == shape else partition_slices(*shape, rows.shards)
            self._tensors.append(Tensor(keys[slot], dtype, shape, slices))

    def _ordinary_keys(self, holding: Holding, before: Binding) -> dict[str, str]:
        """Another optimizer's slots never take the old one's keys, from which it would restore them."""
        table, variable = holding.table, before.keys[PARAMETERS]
        kept = before.keys if table.optimizer == before.table.optimizer else {PARAMETERS: variable}
        stem = variable.removesuffix(VALUE_SUFFIX)
        keys = {slot: kept.get(slot, f"{stem}.S{slot}{VALUE_SUFFIX}") for slot in holding.dtypes}
        if table.optimizer != before.table.optimizer and len(keys) > 1:
            self._warnings.append(
                f"the {table.optimizer} slots of table {quoted(table.name)} are saved beside it, where no Keras "
                "optimizer looks for them; for that, give a checkpoint of the new model as --like"
            )
        return keys

    def _former_layouts(self) -> dict[str, Any]:
        """Each table's entry in the origin's layouts."""
        entries = {
            (embedding.path, entry.table_name): entry
            for embedding in self._embeddings
            if (key := embedding.layouts_key) and (data := self._request.read_metadata(key))
            for entry in parse_layouts(key, data)
        }
        owners = {name: self._owner(name) for name in self._holdings} if entries else {}
        local = {name: (o, self._local_name(o, self._request.former_name(name))) for name, o in owners.items()}
        return {name: entries[where] for name, where in local.items() if where in entries}

    def _stacked(self, placement: Placement, former: Mapping[str, Any]) -> tuple[Placement, tuple[str, ...]]:
        """The placement to write, and whether TensorFlow would stack otherwise."""
        if not placement.num_devices or not placement.cores_per_device:
            raise RequestError(
                "TensorFlow records the number of chips, which the source does not",
                found=f"only that there are {placement.num_shards:,} SparseCores",
                remedy="give --num-devices with --device-kind or --cores-per-device, "
                "or --sharding none for plain tables",
            )
        devices, cores = placement.num_devices, placement.cores_per_device
        tables = [holding.table for name, holding in self._holdings.items() if name in placement.members]
        usage = {
            name: Usage((entry.per_sparse_core_batch_size * (entry.num_sparse_cores // entry.num_partitions),))
            for name, entry in former.items()
        }
        automatic: dict[str, tuple[str, ...]] = {}
        owners = {table.name: self._owner(table.name) for table in tables}
        for owner in dict.fromkeys(owners.values()):
            owned = [table for table in tables if owners[table.name] == owner]
            automatic |= tensorflow_groups(owned, devices, cores, usage)
        if not self._request.auto_stack:
            return placement, regrouping_warnings("TensorFlow", placement, automatic)
        self._assumptions.append(f"tables are stacked by TensorFlow's rules, for a small batch: {listed(automatic)}")
        return sparsecore(tables, automatic, devices, cores), ()

    def _add_stacks(self, placement: Placement, former: Mapping[str, Any]) -> None:
        owned: defaultdict[str, list[Stack]] = defaultdict(list)
        for stack in placement.stacks:
            owner, *more = {self._owner(member.table) for member in stack.members}
            if more:
                raise RequestError(
                    f"stack {quoted(stack.name)} has tables of different embedding objects",
                    found=listed(sorted([owner, *more])),
                    remedy="give each object's tables stacks of their own",
                )
            key_of = partial(self._key, owner, stack.name)
            bindings, dtypes = bind_stack(stack, placement, self._holdings, key_of)
            self._bindings |= {binding.table.name: binding for binding in bindings}
            shape = (placement.num_shards * stack.rows_per_shard, stack.width)
            slices = partition_slices(*shape, placement.num_devices or 1)
            self._tensors += [Tensor(key_of(slot), dtype, shape, slices) for slot, dtype in dtypes.items()]
            self._variables[owner][self._local_name(owner, stack.name)] = {slot: key_of(slot) for slot in dtypes}
            owned[owner].append(stack)
        tables = {name: holding.table for name, holding in self._holdings.items()}
        for owner, stacks in owned.items():
            key, local_name = variable_key(owner, LAYOUTS), partial(self._local_name, owner)
            self._generate(*layouts_tensor(key, stacks, placement, tables, local_name, former))

    def _generate(self, tensor: Tensor, data: bytes) -> None:
        self._tensors.append(tensor)
        self._generated[tensor.key] = data

    def _add_graph(self, placement: Placement) -> None:
        graph = self._graph
        graph.keep_only({tensor.key for tensor in self._tensors})
        for embedding in self._embeddings:
            node = graph.object_at(embedding.path)
            graph.unlink(node, VARIABLES)
            if bool(embedding.layouts_key) != bool(placement.stacks):
                graph.forget_saver(node)
        known = graph.saved_keys()
        for key in [*self._generated, *(key for binding in self._bindings.values() for key in binding.keys.values())]:
            if key not in known:
                graph.add_variable(key)
        for owner, variables in self._variables.items():
            listing = graph.link(graph.object_at(owner), VARIABLES)
            for name, keys in variables.items():
                for slot, key in keys.items():
                    graph.link(graph.link(listing, name), slot, graph.add_variable(key))
        self._generate(*graph.encoded())
