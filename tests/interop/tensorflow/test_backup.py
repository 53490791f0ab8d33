"""Real TensorFlow and Keras load what `backup restore` gives back."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

pytestmark = pytest.mark.filterwarnings("ignore")


class Lookup(tf.Module):
    def __init__(self):
        self.words = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer("words.txt", tf.string, -2, tf.int64, -1), 0
        )
        self.table = tf.Variable(tf.random.normal((300, 8)))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def __call__(self, words):
        return tf.gather(self.table, self.words.lookup(words))


def test_a_saved_model_with_assets(cli):
    Path("words.txt").write_text("a\nb\nc\n")
    model = Lookup()
    for _ in range(2):
        model.table[2].assign(model.table[2] + 1)
        tf.saved_model.save(model, "model")
        cli("backup", "create", "repo", "model")
    shutil.rmtree("model")
    Path("words.txt").unlink()
    cli("backup", "restore", "repo", "out")
    assert np.array_equal(tf.saved_model.load("out")(["c", "b"]), model.table.numpy()[[2, 1]])


def test_an_iterator_which_is_a_variant(cli):
    iterator = iter(tf.data.Dataset.range(10))
    next(iterator), next(iterator)
    tf.train.Checkpoint(data=iterator).save("train/ckpt")
    assert tf.variant in tf.train.load_checkpoint("train").get_variable_to_dtype_map().values()
    cli("backup", "create", "repo", "train")
    cli("backup", "restore", "repo", "out")
    fresh = iter(tf.data.Dataset.range(10))
    tf.train.Checkpoint(data=fresh).restore(tf.train.latest_checkpoint("out")).assert_consumed()
    assert next(fresh) == 2


def test_a_session_from_its_graph_file(cli):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        table = v1.get_variable("t", (13, 4), partitioner=v1.fixed_size_partitioner(3))
        whole = tf.identity(table, "whole")
        session.run(v1.global_variables_initializer())
        expected = session.run(whole)
        v1.train.Saver().save(session, "train/model.ckpt", global_step=7)
    cli("backup", "create", "repo", "train")
    cli("backup", "restore", "repo", "out")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.train.import_meta_graph("out/model.ckpt-7.meta").restore(session, tf.train.latest_checkpoint("out"))
        assert np.array_equal(session.run("whole:0"), expected)


def new_model():
    layers = [keras.layers.Embedding(5000, 16), keras.layers.Flatten(), keras.layers.Dense(5000)]
    return keras.Sequential([keras.Input((1,), dtype="int32"), *layers])


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.weights.json"])
def test_keras_files(cli, name):
    model, is_sharded = new_model(), name.endswith(".json")
    for _ in range(2):
        model.layers[0].embeddings[7].assign(model.layers[0].embeddings[7] + 1)
        model.save(name) if name == "m.keras" else model.save_weights(
            name, max_shard_size=0.0004 if is_sharded else None
        )
        report = cli("backup", "create", "repo", name, "--json").json
    assert report["added_bytes"] < report["bytes"] / 10
    cli("backup", "restore", "repo", "out" if is_sharded else f"out/{name}")
    loaded = keras.saving.load_model(f"out/{name}") if name == "m.keras" else new_model()
    loaded.load_weights(f"out/{name}")
    assert all(map(np.array_equal, loaded.get_weights(), model.get_weights()))
