"""What real Keras 3 and tf-keras save, against the variables of the live model."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.checkpoints import assert_same_bits, tables_in
from tests.interop.tensorflow.keras_models import (
    LIBRARIES,
    OPTIMIZERS,
    expected,
    new_model,
    new_optimizer,
    save,
    scramble,
    train,
    widened,
)

pytestmark = pytest.mark.filterwarnings("ignore")


def read(cli, path, *flags):
    cli("convert", path, "read.npz", "--overwrite", *flags)
    return tables_in("read.npz")


def optimizers_in(cli, path):
    return {table["name"]: table["optimizer"] for table in cli("inspect", path, "--json").json["tables"]}


def weights_of(tables):
    return {f"{name}/parameters": widened(layer.weights[0]) for name, layer in tables.items()}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_optimizer_in_every_kind_of_file(cli, library, name):
    model, tables = new_model(library)
    train(model, new_optimizer(library, name))
    ours = OPTIMIZERS[name][2]
    # Legacy optimizers are not saved in the newer files.
    for kind in (".h5", ".ckpt") if library == "legacy" else (".h5", ".ckpt", ".keras", ".weights.h5"):
        path = save(model, kind, "model")
        # With no config: tf-keras does not name the optimizer, and RMSprop's second slot may be `mom` or `mg`.
        if kind == ".weights.h5" and (library == "keras2" or name == "rmsprop"):
            assert "keys" in cli("convert", path, "no.npz", code=2).err
            continue
        assert_same_bits(read(cli, path), expected(model, tables, name))
        assert optimizers_in(cli, path) == {"user": ours, "item": ours, "frozen": "sgd"}


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_retrieved_checkpoint_restores_into_the_model(cli, library):
    model, tables = new_model(library, item_rows=9)
    train(model, new_optimizer(library, "centered"))
    path, before = save(model, ".ckpt", "model"), expected(model, tables, "centered")
    cli("configure", "store", "--from", path, "--sharding", "mod", "--num-shards", 3)
    cli("load", "store", path)
    cli("retrieve", "store", "back", "--to", "tf")
    fresh, fresh_tables = new_model(library, item_rows=9)
    fresh.compile(new_optimizer(library, "centered"), "mse", run_eagerly=True)
    fresh.train_on_batch(np.array([[3]]), np.zeros((1, 2), np.float32))
    tf.train.Checkpoint(model=fresh, optimizer=fresh.optimizer).read(
        tf.train.latest_checkpoint("back")
    ).assert_consumed()
    assert_same_bits(expected(fresh, fresh_tables, "centered"), before)
    assert_same_bits({"": widened(fresh.weights[-2])}, {"": widened(model.weights[-2])})


@pytest.mark.parametrize("library", LIBRARIES)
def test_tables_of_one_shape_are_told_apart_only_by_names(cli, library):
    model, tables = new_model(library, item_rows=9)
    train(model, new_optimizer(library, "adam"))
    for kind in (".h5", ".ckpt"):
        assert_same_bits(read(cli, save(model, kind, "model")), expected(model, tables, "adam"))
    if library != "legacy":
        path = save(model, ".keras", "model")
        assert "one shape" in cli("convert", path, "no.npz", code=2).err
        assert_same_bits(read(cli, path, "--weights-only"), weights_of(tables))


@pytest.mark.parametrize("library", ["keras3", "keras2"])
def test_a_subclassed_model_that_is_built_by_fit(cli, library):
    k = LIBRARIES[library]

    class Ranker(k.Model):
        def __init__(self):
            super().__init__()
            self.zebra = k.layers.Embedding(9, 4, name="user")
            self.towers = {"a": k.layers.Embedding(7, 4, name="item")}
            self.head = k.layers.Dense(2)

        def call(self, ids):
            return self.head(self.zebra(ids[:, 0]) + self.towers["a"](ids[:, 0]))

    model = Ranker()
    model.compile(new_optimizer(library, "ftrl"), "mse")
    model.fit(np.array([[1], [2]]), np.ones((2, 2), np.float32), verbose=0)
    scramble(model, model.optimizer)
    wanted = expected(model, {"user": model.zebra, "item": model.towers["a"]}, "ftrl")
    for kind in (".ckpt", ".weights.h5", ".keras") if library == "keras3" else (".ckpt",):
        assert_same_bits(read(cli, save(model, kind, "model")), wanted)


def test_sharded_weights(cli):
    model, tables = new_model("keras3", item_rows=100)
    train(model, new_optimizer("keras3", "adam"))
    model.save_weights("model.weights.json", max_shard_size=2000 / 2**30)
    assert_same_bits(read(cli, "model.weights.json"), expected(model, tables, "adam"))


@pytest.mark.parametrize("library", ["keras3", "keras2"])
def test_saved_models(cli, library):
    model, tables = new_model(library)
    model.export("export")
    assert_same_bits(read(cli, "export"), weights_of(tables))


@pytest.mark.parametrize("library", ["keras3", "keras2"])
def test_bfloat16(cli, library):
    model, tables = new_model(library, dtype="bfloat16")
    for kind in (".h5", ".keras"):
        assert_same_bits(read(cli, save(model, kind, "model")), weights_of(tables))


def test_old_weights_only_file(cli):
    model, tables = new_model("keras2")
    model.save_weights("weights.h5")
    assert_same_bits(read(cli, "weights.h5"), weights_of(tables))


@pytest.mark.parametrize("library", ["keras3", "keras2"])
def test_a_moving_average_is_a_slot_of_its_own(cli, library):
    model, tables = new_model(library)
    train(model, new_optimizer(library, "adam", use_ema=True))
    wanted, weights = expected(model, tables, "adam"), model.trainable_weights
    for weight, average in zip(weights, model.optimizer._model_variables_moving_average, strict=True):
        wanted |= {f"{name}/average": widened(average) for name, layer in tables.items() if layer.weights[0] is weight}
    for kind in (".keras", ".h5", ".ckpt"):
        assert_same_bits(read(cli, save(model, kind, "model")), wanted)
    cli("convert", save(model, ".weights.h5", "model"), "no.npz", code=2)  # and not taken for amsgrad


def test_loss_scaling(cli):
    model, tables = new_model("keras3")
    inner = new_optimizer("keras3", "ftrl")
    train(model, keras.optimizers.LossScaleOptimizer(inner))
    for kind in (".keras", ".weights.h5", ".h5", ".ckpt"):
        assert_same_bits(read(cli, save(model, kind, "model")), expected(model, tables, "ftrl", inner))


@pytest.mark.parametrize("kind", ["Lion", "Nadam", "Adamax", "Lamb"])
def test_other_optimizers_keep_their_own_slot_names(cli, kind):
    model, _ = new_model("keras3")
    train(model, getattr(keras.optimizers, kind)())
    prefix = f"{model.optimizer.name}/user_embeddings_"
    wanted = {v.path.replace(prefix, "user/"): widened(v) for v in model.optimizer.variables if prefix in v.path}
    assert wanted
    for suffix in (".weights.h5", ".h5", ".ckpt"):
        path = save(model, suffix, "model")
        found = read(cli, path, "--table-name", "user")
        assert_same_bits({key: values for key, values in found.items() if key != "user/parameters"}, wanted)
        assert optimizers_in(cli, path)["user"] == "custom"


def test_the_velocity_of_sgd_is_not_momenta(cli):
    """After one step from rest, `momenta` is the gradient and Keras's slot is -learning_rate times it."""
    for optimizer, slot, value in (
        (tf_keras.optimizers.legacy.SGD(0.5, 0.9, name="mine"), "velocity", -0.5),
        (keras.optimizers.SGD(0.5, 0.9, name="mine"), "velocity", -0.5),
        (tf.compat.v1.train.MomentumOptimizer(0.5, 0.9), "momenta", 1),
    ):
        table = tf.Variable(tf.zeros((3, 2)), name="user/embeddings")
        optimizer.apply_gradients([(tf.ones((3, 2)), table)])
        found = read(cli, tf.train.Checkpoint(table=table, optimizer=optimizer).write("model"))
        assert_same_bits(found, {"user/parameters": table.numpy(), f"user/{slot}": np.full((3, 2), value, "f4")})
