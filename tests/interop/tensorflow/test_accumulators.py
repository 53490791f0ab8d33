"""Random sequences of calls, made on a store and on TensorFlow's conditional accumulators."""

import numpy as np
import pytest
import tensorflow as tf

import embedckpt
from tests.updates.stores import Store

ROWS, DIM, CALLS = 12, 3, 150
v1 = tf.compat.v1


class Dense:
    output = "taken.npy"

    def __init__(self, reduction, step, number):
        self.theirs = v1.ConditionalAccumulator(tf.float32, (ROWS, DIM), reduction_type=reduction.upper())
        self.values = v1.placeholder(tf.float32)
        self.apply, self.take = self.theirs.apply_grad(self.values, step), self.theirs.take_grad(number)

    def gradient(self, random, store):
        values = random.standard_normal((ROWS, DIM), np.float32)
        return {self.values: values}, store.dense(values)

    def assert_same(self, ours, theirs):
        np.testing.assert_array_equal(ours, theirs)


class Sparse:
    output = "taken.npz"

    def __init__(self, reduction, step, number):
        self.theirs = v1.SparseConditionalAccumulator(tf.float32, (ROWS, DIM), reduction_type=reduction.upper())
        self.ids, self.values = v1.placeholder(tf.int64), v1.placeholder(tf.float32)
        self.apply = self.theirs.apply_grad(self.ids, self.values, local_step=step)
        self.take = self.theirs.take_grad(number)

    def gradient(self, random, store):
        ids = np.unique(random.integers(ROWS, size=5))
        values = random.standard_normal((len(ids), DIM), np.float32)
        values[0] = 0
        return {self.ids: ids, self.values: values}, store.save(row_ids=ids, gradients=values)

    def assert_same(self, ours, theirs):
        with ours:
            np.testing.assert_array_equal(ours["row_ids"], theirs.indices)
            np.testing.assert_array_equal(ours["gradients"], theirs.values)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", [Dense, Sparse])
def test_random_calls(tmp_path, kind, reduction, seed):
    random, store, seen = np.random.default_rng(seed), Store(tmp_path, {"t": (ROWS, DIM, "sgd")}), set()
    report, output = embedckpt.accumulator_status(store.path), tmp_path / kind.output
    with tf.Graph().as_default(), v1.Session() as session:
        step, number = v1.placeholder(tf.int64, ()), v1.placeholder(tf.int32, ())
        pair = kind(reduction, step, number)
        set_step, count = pair.theirs.set_global_step(step), pair.theirs.num_accumulated()
        for call in random.choice(["apply", "take", "set"], CALLS, p=[0.75, 0.15, 0.1]):
            near, required = report.tables[0].global_step + int(random.integers(-2, 4)), int(random.integers(1, 7))
            if call == "apply":
                feed, file = pair.gradient(random, store)
                session.run(pair.apply, {**feed, step: near})
                report = embedckpt.accumulator_apply(store.path, file, table_name="t", local_step=near)
            elif call == "set":
                session.run(set_step, {step: near})
                report = embedckpt.accumulator_set_step(store.path, near, table_name="t")
            else:
                options = {"reduction": reduction, "output": output, "overwrite": True}
                report = embedckpt.accumulator_take(store.path, table_name="t", num_required=required, **options)
                if report.outcome == "taken":
                    taken = session.run(pair.take, {number: required}, options=v1.RunOptions(timeout_in_ms=60_000))
                    pair.assert_same(np.load(output), taken)
                else:
                    with pytest.raises((tf.errors.DeadlineExceededError, tf.errors.CancelledError)):
                        session.run(pair.take, {number: required}, options=v1.RunOptions(timeout_in_ms=10))
            seen.add(report.outcome)
            assert session.run(count) == report.tables[0].count
    assert seen == {"stale", "added", "taken", "too_few", "set"}
