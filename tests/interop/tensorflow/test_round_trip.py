"""A checkpoint that went through a store is, to TensorFlow, the one that it wrote."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable

from tests.checkpoints import PLAIN_CASES, Case, assert_same_bits, tables_in
from tests.formats.bundles import open_bundle
from tests.interop.tensorflow.embeddings import filled, latest, parameters_of, restored, tensors_in, v1, values_of

CASES = [*PLAIN_CASES, Case("tf2-legacy-slots"), Case("sparsecore-stacked")]
PLACEMENTS = {
    "div": ["--sharding", "div", "--num-shards", 4],
    "mod": ["--sharding", "mod", "--num-shards", 3],
    "sparsecore": ["--num-devices", 2, "--device-kind", "v6e"],
}


def round_trip(cli, source, *flags, placement="mod"):
    cli("configure", "store", "--from", source, *flags, *PLACEMENTS[placement])
    cli("load", "store", source, *flags)
    cli("retrieve", "store", "back", "--to", "tf")
    return latest("back")


def slices_in(prefix):
    return {tensor.key: tensor.slices for tensor in open_bundle(prefix).contents.tensors}


def assert_equal_checkpoints(found, original):
    assert tensors_in(found) == tensors_in(original)
    assert slices_in(found) == slices_in(original)


def random_tables(shapes, slots):
    rng = np.random.default_rng(0)
    return {f"{name}/{s}": rng.random(shape, "f4") for name, shape in shapes.items() for s in ("parameters", *slots)}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_tensor_comes_back(cli, case, placement):
    back = round_trip(cli, case.path, *case.source_flags, placement=placement)
    original = case.path / "variables" / "variables" if case.path.is_dir() else case.path
    if case.name != "sparsecore-stacked":
        assert_equal_checkpoints(back, original)
        return
    # Padding belongs to no id, and is written afresh.
    found, wanted = tensors_in(back), tensors_in(original)
    for key in {key for table in case.facts["tables"].values() for key in table["keys"].values()}:
        ours, theirs = (np.frombuffer(tensors[key][2], "f4") for tensors in (found, wanted))
        found[key] = (*found[key][:2], np.where(theirs == 7777, theirs, ours).tobytes())
    assert found == wanted
    assert slices_in(back) == slices_in(original)
    assert_same_bits(restored("back", case.expected)[0], parameters_of(case.expected))


@pytest.mark.parametrize("case", [case for case in CASES if case.config], ids=lambda case: case.name)
def test_a_saver_with_partitioned_variables_restores_it(cli, case):
    back, facts = round_trip(cli, case.path, *case.source_flags), case.facts
    with tf.Graph().as_default(), v1.Session() as session:
        lookups = {}
        for name, table in facts["tables"].items():
            partitioner = v1.fixed_size_partitioner(min(table["rows"], facts["hosts"]))
            for slot, key in table["keys"].items():
                variable = v1.get_variable(key, (table["rows"], table["dim"]), partitioner=partitioner)
                ids = np.arange(table["rows"])
                lookups[f"{name}/{slot}"] = v1.nn.embedding_lookup(variable, ids, facts.get("sharding", "div"))
        v1.train.Saver().restore(session, back)
        assert_same_bits(session.run(lookups), case.expected)


V1_OPTIMIZERS = {
    "sgd": (lambda: v1.train.GradientDescentOptimizer(0.1), {}),
    "adagrad": (lambda: v1.train.AdagradOptimizer(0.1), {"accumulators": "accumulator"}),
    "momentum": (lambda: v1.train.MomentumOptimizer(0.1, 0.9), {"momenta": "momentum"}),
    "ftrl": (lambda: v1.train.FtrlOptimizer(0.1), {"accumulators": "accum", "linears": "linear"}),
    "adam": (v1.train.AdamOptimizer, {"momenta": "m", "velocities": "v"}),
    "rmsprop": (lambda: v1.train.RMSPropOptimizer(0.1), {"ms": "rms", "mom": "momentum"}),
    "centered_rmsprop": (
        lambda: v1.train.RMSPropOptimizer(0.1, centered=True),
        {"ms": "rms", "mom": "momentum", "mg": "mg"},
    ),
    "proximal_adagrad": (lambda: v1.train.ProximalAdagradOptimizer(0.1), {"accumulators": "accumulator"}),
    "adadelta": (v1.train.AdadeltaOptimizer, {"accumulators": "accum", "updates": "accum_update"}),
}


def save_with_saver(name, optimizer_scope, partitions):
    """Table `outer/embedding`, trained inside that scope. Returns the prefix and the table's arrays."""
    make, slots = V1_OPTIMIZERS[name]
    with tf.Graph().as_default(), v1.Session() as session:
        partitioner = v1.fixed_size_partitioner(partitions) if partitions else None
        table = v1.get_variable("outer/embedding", (11, 3), partitioner=partitioner)
        parts, optimizer = list(table) if partitions else [table], make()
        with v1.variable_scope(optimizer_scope):
            optimizer.minimize(tf.reduce_sum(v1.nn.embedding_lookup(parts, [1, 5, 9])))
        session.run([v.assign(tf.random.uniform(v.shape)) for v in v1.global_variables()])
        variables = {slot: [optimizer.get_slot(part, own) for part in parts] for slot, own in slots.items()}
        values = session.run({"parameters": parts, **variables})
        path = v1.train.Saver().save(session, "./model.ckpt", write_meta_graph=False)
    return path, {f"outer/embedding/{slot}": np.concatenate(pieces) for slot, pieces in values.items()}


@pytest.mark.parametrize(
    ("scope", "partitions"),
    [("", 0), ("", 3), ("outer", 0), ("dnn", 1), ("a/scope/that/is/longer/than/the/name", 1)],
)
@pytest.mark.parametrize("name", V1_OPTIMIZERS)
def test_every_v1_optimizer_under_a_saver(cli, name, scope, partitions):
    path, wanted = save_with_saver(name, scope, partitions)
    assert_equal_checkpoints(round_trip(cli, path, "--source-sharding", "div"), path)
    cli("retrieve", "store", "all.npz")
    assert_same_bits(tables_in("all.npz"), wanted)
    assert [table["optimizer"] for table in cli("inspect", path, "--json").json["tables"]] == [name]


def test_slots_that_a_scope_scatters_over_several_keys_are_put_together(cli):
    """Inside a scope, TensorFlow saves each partition's slot under a key of its own: `T/t_0/Adagrad`, `T/t_1/...`."""
    path, wanted = save_with_saver("adagrad", "dnn", 3)
    cli("convert", path, "all.npz", "--source-sharding", "div")
    assert_same_bits(tables_in("all.npz"), wanted)


@pytest.mark.parametrize("name", V1_OPTIMIZERS)
def test_every_v1_optimizer_in_an_object_based_checkpoint(cli, name):
    make, slots = V1_OPTIMIZERS[name]
    table, optimizer = tf.Variable(tf.random.uniform((11, 3))), make()
    optimizer.apply_gradients([(tf.random.uniform((11, 3)), table)])
    path = tf.train.Checkpoint(word=table, optimizer=optimizer).write("model")
    assert_equal_checkpoints(round_trip(cli, path, "--source-table", "word"), path)
    cli("retrieve", "store", "all.npz")
    wanted = {f"word/{slot}": optimizer.get_slot(table, own).numpy() for slot, own in slots.items()}
    assert_same_bits(tables_in("all.npz"), {"word/parameters": table.numpy(), **wanted})


@pytest.mark.parametrize("kind", ["training", "serving"])
@pytest.mark.parametrize("slots", [(), ("accumulators", "momenta")], ids=["sgd", "adagrad_momentum"])
def test_odd_table_names(cli, kind, slots):
    arrays = random_tables({"a/b": (9, 3), "a": (9, 3), "c.d": (4, 2), "e.Sf/..": (2, 5), "é": (1, 1)}, slots)
    path = tf.train.Checkpoint(embedding=filled(arrays, kind)).write("model")
    assert_equal_checkpoints(round_trip(cli, path), path)
    for flags in (["--sharding", "none", "--tables-only"], ["--sharding", "div", "--num-shards", 2]):
        cli("convert", "store", "plain", "--to", "tf", "--overwrite", *flags)
        assert_same_bits(restored("plain", arrays, kind)[0], arrays)


def test_two_embedding_objects_with_a_name_in_common(cli):
    first = random_tables({"user": (9, 3), "item": (5, 3)}, ["accumulators"])
    second = random_tables({"user": (20, 2)}, [])
    path = tf.train.Checkpoint(embedding=filled(first), tower=tf.train.Checkpoint(e=filled(second))).write("model")
    assert_equal_checkpoints(round_trip(cli, path), path)
    cli("convert", path, "cores", "--num-devices", 2, "--device-kind", "v5p")
    cli("convert", "cores", "plain", "--sharding", "none")
    other = filled({key: 0 * values for key, values in second.items()})
    found, status = restored("plain", first, "training", tower=tf.train.Checkpoint(e=other))
    status.assert_consumed()
    assert_same_bits(found, first)
    assert_same_bits(values_of(other), second)


def test_a_sharded_variable(cli):
    def sharded(values, parts):
        pieces = [tf.Variable(piece) for piece in np.array_split(values, parts)]
        return ShardedVariable(pieces)

    values = np.random.default_rng(0).random((11, 3), "f4")
    path = tf.train.Checkpoint(layer=tf.train.Checkpoint(embeddings=sharded(values, 3))).write("model")
    assert_equal_checkpoints(round_trip(cli, path), path)
    fresh = sharded(0 * values, 2)
    tf.train.Checkpoint(layer=tf.train.Checkpoint(embeddings=fresh)).read(latest("back")).assert_consumed()
    assert_same_bits({"": np.concatenate(fresh.variables)}, {"": values})
    cli("retrieve", "store", "all.npz")
    assert_same_bits(tables_in("all.npz"), {"layer/embeddings/parameters": values})


def test_the_weights_of_a_custom_combiner_are_not_slots(cli):
    arrays = random_tables({"user": (9, 3)}, ["accumulators"])
    embedding = filled(arrays)
    embedding._variables["user"]["custom_combiner_variables"] = tf.Variable([1.0, 2.0, 3.0])
    path = tf.train.Checkpoint(embedding=embedding).write("model")
    assert_equal_checkpoints(round_trip(cli, path), path)
    cli("retrieve", "store", "all.npz")
    assert_same_bits(tables_in("all.npz"), arrays)
