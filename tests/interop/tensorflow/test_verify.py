"""No false alarm on what TensorFlow and Keras initialise and train, and an alarm when it is spoiled."""

import numpy as np
import pytest
import tensorflow as tf

import embedckpt

v1 = tf.compat.v1
ROWS, DIM = 300, 4

OPTIMIZERS = {
    "ftrl": lambda: v1.train.FtrlOptimizer(0.1),
    "ftrl_sparse": lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=5.0, initial_accumulator_value=1e-3),
    "adagrad": lambda: v1.train.AdagradOptimizer(0.1),
    "adadelta": lambda: v1.train.AdadeltaOptimizer(0.1),
    "adam": lambda: v1.train.AdamOptimizer(0.1),
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "centered": lambda: v1.train.RMSPropOptimizer(1e-3, 0.9, 0.5, 1e-3, centered=True),
    "centered_slow": lambda: v1.train.RMSPropOptimizer(1e-3, 0.99, 0.5, 1e-3, centered=True),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One table per optimizer. Most rows are never looked up, and the first get one gradient over and over."""
    folder, rng, paths = tmp_path_factory.mktemp("trained"), np.random.default_rng(0), {}
    with tf.Graph().as_default(), v1.Session() as session:
        ids, step, updates = v1.placeholder(tf.int32, [None]), v1.train.create_global_step(), []
        v1.get_variable("causal_mask", initializer=np.triu(np.full((4, 4), -np.inf, np.float32), 1), trainable=False)
        steady = rng.normal(size=(20, DIM)).astype(np.float32)
        for name, optimizer in OPTIMIZERS.items():
            table = v1.get_variable(name, (ROWS, DIM), partitioner=v1.fixed_size_partitioner(2))
            rows = v1.nn.embedding_lookup(table, ids)
            loss = tf.reduce_sum(rows[:20] * steady) + tf.reduce_sum(tf.square(rows[20:] - 1))
            updates.append(optimizer().minimize(loss, var_list=list(table)))
        updates.append(step.assign_add(1))
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver()
        paths["fresh"] = saver.save(session, f"{folder}/model", step, write_meta_graph=False)
        for _ in range(2000):
            session.run(updates, {ids: [*range(20), *rng.integers(20, 100, 4)]})
        paths["trained"] = saver.save(session, f"{folder}/model", step, write_meta_graph=False)
        session.run([each.initializer for each in v1.global_variables() if each.op.name.endswith("/Ftrl_1")])
        paths["spoiled"] = saver.save(session, f"{folder}/spoiled", step, write_meta_graph=False)
    return paths


@pytest.mark.parametrize("state", ["fresh", "trained"])
def test_name_based_checkpoints_are_sound(saved, state):
    report = embedckpt.verify(saved[state])
    assert (report.findings, set(report.tables)) == ((), set(OPTIMIZERS))


def test_training_leaves_ms_below_mg_squared_by_rounding(saved):
    ms, mg = (tf.train.load_variable(saved["trained"], f"centered_slow/{key}") for key in ("RMSProp", "RMSProp_1"))
    assert (ms < mg * mg).any()


def test_lost_linears_are_found(saved):
    findings = embedckpt.verify(saved["spoiled"]).findings
    assert [(each.kind, each.table) for each in findings] == [
        ("wiped_weights", name) for name in ("ftrl", "ftrl_sparse")
    ]


def test_trained_rows_are_those_that_were_looked_up(saved):
    (table,) = embedckpt.inspect(saved["trained"], stats=True, table_names=["ftrl"]).tables
    assert (table.stats.trained_rows, table.stats.shard_trained_rows) == (100, (50, 50))


@pytest.mark.parametrize("name", ["Ftrl", "RMSprop", "Adam"])
def test_keras_files_are_sound(tmp_path, name):
    import keras

    optimizer = getattr(keras.optimizers, name)(**({"centered": True} if name == "RMSprop" else {}))
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(ROWS, DIM), keras.layers.Dense(1)])
    model.compile(optimizer, "mse")
    optimizer.build(model.trainable_variables)
    for state in ("fresh", "trained"):
        model.save_weights(path := tmp_path / f"{state}.weights.h5")
        report = embedckpt.verify(path)
        assert (report.findings, len(report.tables)) == ((), 1)
        model.fit(np.arange(200) % 50, np.arange(200) / 200, batch_size=8, verbose=0)
