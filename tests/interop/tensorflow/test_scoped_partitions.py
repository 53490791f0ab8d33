"""Partitioned tables whose optimizer was applied inside a scope, as in Estimators: a key per partition of a slot."""

import numpy as np
import pytest
import tensorflow as tf

from tests.checkpoints import assert_same_bits, tables_in

v1 = tf.compat.v1
ROWS = 50


def run_model(scope, partitions, prefix, restore):
    """Train and save, or else restore. Returns the table and its slots."""
    with tf.Graph().as_default(), v1.variable_scope(scope):
        table = v1.get_variable("t", [ROWS, 3], partitioner=v1.fixed_size_partitioner(partitions))
        optimizer = v1.train.FtrlOptimizer(0.1)
        step = optimizer.minimize(tf.reduce_sum(tf.square(table)))
        slots = {"accumulators": "accum", "linears": "linear"}
        arrays = {
            f"{scope}/t/{ours}": tf.concat([optimizer.get_slot(part, theirs) for part in table], 0)
            for ours, theirs in slots.items()
        }
        saver = v1.train.Saver()
        with v1.Session() as session:
            if restore:
                saver.restore(session, prefix)
            else:
                session.run(v1.global_variables_initializer())
                session.run(step)
                saver.save(session, prefix, write_meta_graph=False)
            return session.run({**arrays, f"{scope}/t/parameters": tf.convert_to_tensor(table)})


@pytest.mark.parametrize("scope", ["a", "dnn", "a_rather_long_scope"])
@pytest.mark.parametrize(("partitions", "afterwards"), [(3, 12), (12, 2)])
def test_they_are_read_given_back_and_repartitioned(cli, scope, partitions, afterwards):
    expected = run_model(scope, partitions, "./in/model", restore=False)
    assert len(tf.train.list_variables("in")) > 3
    cli("configure", "store", "--from", "in", "--sharding", "mod", "--num-shards", 4)
    cli("load", "store", "in", "--source-sharding", "div")
    cli("retrieve", "store", "all.npz")
    assert_same_bits(tables_in("all.npz"), expected)
    cli("retrieve", "store", "back")
    assert tf.train.list_variables("back") == tf.train.list_variables("in")
    assert_same_bits(run_model(scope, partitions, "back/model", restore=True), expected)
    cli("convert", "back", "out", "--num-shards", afterwards)
    assert_same_bits(run_model(scope, afterwards, "out/model", restore=True), expected)
    assert np.ptp(expected[f"{scope}/t/linears"]) > 0
