"""Our outputs in real NNX models, restored by jax-tpu-embedding and unstacked by its own functions."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from google.protobuf import text_format
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils, embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking
from jax_tpu_embedding.sparsecore.lib.proto import embedding_spec_pb2
from jax_tpu_embedding.sparsecore.utils import utils

import embedckpt
from tests.checkpoints import Case, assert_same_bits, tables_in
from tests.jax_checkpoints import FTRL, expected_of
from tests.paths import JAX

STACKED = Case("sparsecore-stacked")

OUR_SLOTS = {"accumulator": "accumulators", "linear": "linears", "momentum": "momenta", "velocity": "velocities"}
OPTIMIZERS = {
    "sgd": embedding_spec.SGDOptimizerSpec(0.1),
    "adagrad": embedding_spec.AdagradOptimizerSpec(0.1, 0.3),
    "adagrad_momentum": embedding_spec.AdagradMomentumOptimizerSpec(0.1),
    "adam": embedding_spec.AdamOptimizerSpec(0.1),
    "ftrl": embedding_spec.FTRLOptimizerSpec(0.05, l1_regularization_strength=0.01),
    "f2a": embedding_spec.F2AOptimizerSpec(0.1),
    "laprop": embedding_spec.LaPropOptimizerSpec(0.1),
}
EVERY_KIND = [(f"{kind}{n}", 37 + 90 * n, 3 + 2 * n, kind) for kind in OPTIMIZERS for n in range(2)]


class Model(nnx.Module):
    def __init__(self, features, mesh, dense):
        self.embedding_layer = embed.SparseCoreEmbed(features, "x", mesh, nnx.Rngs(0))
        if dense:
            self.dense = nnx.Linear(16, 3, rngs=nnx.Rngs(mesh.size))


class Job:
    """A model on CPU devices that pass for chips. `tables` are (name, rows, dim, optimizer)."""

    def __init__(self, tables, devices, cores, *, dense=True, stack=table_stacking.auto_stack_tables, wrt=None):
        self.devices, self.cores = devices, cores
        self.features = [
            embedding_spec.FeatureSpec(
                name=f"{name}_ids",
                table_spec=embedding_spec.TableSpec(
                    name=name,
                    vocabulary_size=rows,
                    embedding_dim=dim,
                    initializer=jax.nn.initializers.zeros,
                    optimizer={**OPTIMIZERS, "slow ftrl": embedding_spec.FTRLOptimizerSpec(0.001)}[optimizer],
                    combiner="sum",
                ),
                input_shape=(64, 1),
                output_shape=(64, dim),
            )
            for name, rows, dim, optimizer in tables
        ]
        stack(self.features, devices, cores)
        embedding.prepare_feature_specs_for_training(self.features, devices, cores)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(utils.NUM_SC_PER_DEVICE_MAP, "cpu", cores)
            self.model = Model(self.features, jax.sharding.Mesh(jax.devices()[:devices], "x"), dense)
        transform = optax.adam(0.1) if dense else optax.sgd(0.1)
        self.optimizer = (
            nnx.Optimizer(self.model, transform, wrt=wrt) if wrt else embed.PartitionedOptimizer(self.model, transform)
        )
        self.spec = embedding.create_proto_from_feature_specs(self.features, devices, cores)

    def trained(self):
        rng = np.random.default_rng(0)

        def fill(values):
            return jax.device_put(rng.random(values.shape, np.float32), values.sharding) if values.ndim else values

        nnx.update(self.model, jax.tree.map(fill, nnx.state(self.model)))
        nnx.update(self.optimizer, jax.tree.map(fill, nnx.state(self.optimizer)))
        return self

    def save(self, path):
        with checkpoint_utils.create_checkpoint_manager(
            cp_path=path, cp_options=ocp.CheckpointManagerOptions()
        ) as manager:
            checkpoint_utils.save_checkpoint(
                cp_manager=manager,
                step=3,
                model=self.model,
                optimizer=self.optimizer,
                feature_specs=self.features,
                num_global_devices=self.devices,
                num_sc_per_device=self.cores,
            )
        return path

    def restore(self, path):
        checkpoint_utils.restore_checkpoint(input_checkpoint_path=path, model=self.model, optimizer=self.optimizer)
        return self

    def logical(self, variables=None):
        """By the model's own stacking, whatever a checkpoint's spec says."""
        found = {}
        variables = variables or self.model.embedding_layer.embedding_table.get_value()
        for stack in self.spec.stacked_table_specs:
            table, slots = variables[stack.stack_name]
            spec = embedding_spec_pb2.EmbeddingSpecProto(stacked_table_specs=[stack])
            names = OUR_SLOTS if "local_step" not in slots._fields else {}
            for slot, values in {"parameters": table, **slots._asdict()}.items():
                values = jax.numpy.asarray(np.asarray(values))
                tables = table_stacking.unstack_and_unshard_stacked_tables({stack.stack_name: values}, spec)
                found |= {f"{name}/{names.get(slot, slot)}": np.asarray(rows) for name, rows in tables.items()}
        return found


def spec_in(path):
    [file] = path.glob("*/embedding_spec/proto.pbtxt")
    return text_format.Parse(file.read_text(), embedding_spec_pb2.EmbeddingSpecProto())


def tables_of(checkpoint):
    return [(table.name, table.rows, table.dim, table.optimizer) for table in embedckpt.inspect(checkpoint).tables]


def by_hand(features, devices, cores):
    names = ["ftrl1", "ftrl0", "wide"]
    table_stacking.stack_tables(features, names, devices, cores, rotation=3, stack_name="mine")


@pytest.mark.parametrize(
    ("tables", "options"),
    [(EVERY_KIND, {}), ([*EVERY_KIND[6:10], ("wide", 9, 17, "ftrl")], {"stack": by_hand})],
    ids=["every optimizer", "stacked by hand"],
)
def test_a_model_on_another_topology_restores_it(tmp_path, tables, options):
    before = Job(tables, 4, 4, **options).trained()
    expected = before.logical()
    embedckpt.convert(before.save(tmp_path / "in"), tmp_path / "tables.npz")
    assert_same_bits(tables_in(tmp_path / "tables.npz"), expected)
    embedckpt.convert(tmp_path / "in", tmp_path / "out", num_devices=2, device_kind="v6e")
    after = Job(tables, 2, 2, **options).restore(tmp_path / "out")
    assert spec_in(tmp_path / "out") == after.spec
    assert_same_bits(after.logical(), expected)
    assert np.array_equal(after.model.dense.kernel[...], before.model.dense.kernel[...])


@pytest.mark.parametrize("chunk_size", [300, 5000], ids=["parts of a shard", "several shards"])
def test_chunks_that_suit_the_shards_are_restored(tmp_path, monkeypatch, chunk_size):
    monkeypatch.setattr("embedckpt.formats.orbax.zarr.CHUNK_SIZE", chunk_size)
    embedckpt.convert(FTRL, tmp_path / "out", num_devices=8, device_kind="v6e")
    assert list((tmp_path / "out").rglob("c/1/0"))
    tables = [(*table[:3], "slow ftrl" if table[0] == "hour" else "ftrl") for table in tables_of(FTRL)]
    assert_same_bits(Job(tables, 8, 2).restore(tmp_path / "out").logical(), expected_of(FTRL))


def test_optax_state_of_the_stacks_moves_with_them(tmp_path):
    def first_moments(job):
        return job.logical(job.optimizer.opt_state[0].mu["embedding_layer"]["embedding_table"].get_value())

    before = Job(EVERY_KIND[:4], 2, 4, wrt=nnx.Param).trained()
    embedckpt.convert(before.save(tmp_path / "in"), tmp_path / "out", num_devices=1, device_kind="v6e")
    after = Job(EVERY_KIND[:4], 1, 2, wrt=nnx.Param).restore(tmp_path / "out")
    assert_same_bits(after.logical(), before.logical())
    assert_same_bits(first_moments(after), first_moments(before))


def test_the_fixture_is_restored_and_the_official_converter_reads_our_output(tmp_path):
    embedckpt.convert(FTRL, tmp_path / "out", num_devices=8, device_kind="v6e")
    tables = [(*table[:3], "slow ftrl" if table[0] == "hour" else "ftrl") for table in tables_of(FTRL)]
    assert_same_bits(Job(tables, 8, 2).restore(tmp_path / "out").logical(), expected_of(FTRL))
    checkpoint_utils.convert_cross_topology_checkpoint(
        input_checkpoint_path=tmp_path / "out", output_checkpoint_path=tmp_path / "logical"
    )
    embedckpt.convert(tmp_path / "logical", tmp_path / "tables.npz")
    assert_same_bits(tables_in(tmp_path / "tables.npz"), expected_of(FTRL))


def test_tensorflow_to_jax_with_the_usual_names(tmp_path):
    embedckpt.convert(STACKED.path, tmp_path / "out", to="orbax", num_devices=2, device_kind="v6e")
    job = Job(tables_of(STACKED.path), 2, 2, dense=False).restore(tmp_path / "out")
    assert_same_bits(job.logical(), STACKED.expected)
    assert list(map(geometry, spec_in(tmp_path / "out").stacked_table_specs)) == list(
        map(geometry, job.spec.stacked_table_specs)
    )


def geometry(stack):
    tables = [(t.table_name, t.padded_vocab_size, t.row_offset_in_shard, t.shard_rotation) for t in stack.table_specs]
    return (
        stack.stack_name,
        stack.stack_vocab_size,
        stack.stack_embedding_dim,
        stack.table_specs[0].optimizer.type,
        tables,
    )


def test_tensorflow_to_jax_like_a_fresh_model(tmp_path):
    tables = tables_of(STACKED.path)[::-1]
    fresh = Job(tables, 4, 2).trained()
    embedckpt.convert(STACKED.path, tmp_path / "out", like=fresh.save(tmp_path / "fresh"))
    job = Job(tables, 4, 2).restore(tmp_path / "out")
    assert_same_bits(job.logical(), STACKED.expected)
    assert np.array_equal(job.model.dense.kernel[...], fresh.model.dense.kernel[...])


@pytest.mark.parametrize("name", ["plain-zarr3", "plain-v1"])
def test_a_plain_tree_is_stacked_as_a_model_would(tmp_path, name):
    source = JAX / name / "checkpoint"
    embedckpt.convert(source, tmp_path / "out", num_devices=2, device_kind="v5p")
    job = Job(tables_of(source), 2, 4, dense=False).restore(tmp_path / "out")
    assert_same_bits(job.logical(), expected_of(source))


def test_orbax_restores_a_plain_tree_of_any_optimizer(tmp_path):
    case = Case("tf1-four-optimizers")
    embedckpt.convert(
        case.path, tmp_path / "out", to="orbax", source_options=embedckpt.SourceOptions(layout=case.config)
    )
    with ocp.CheckpointManager(tmp_path / "out") as manager:
        restored = manager.restore(manager.latest_step())
    found = {f"{name}/{slot}": np.asarray(v) for name, slots in restored["state"].items() for slot, v in slots.items()}
    assert_same_bits(found, case.expected)
    assert "global_step" in restored["other_tensors"]
