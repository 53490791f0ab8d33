"""Random sequences of calls, made on our rules and on TensorFlow's conditional accumulators."""

import numpy as np
import pytest
import tensorflow as tf

from embedckpt.optimizers.accumulator import RowSums, Tally, add_dense, reduced
from embedckpt.optimizers.gradients import from_rows

ROWS, DIM, CALLS = 12, 3, 300
v1 = tf.compat.v1


class Dense:
    def __init__(self, reduction, step, number):
        self.theirs = v1.ConditionalAccumulator(tf.float32, (ROWS, DIM), reduction_type=reduction.upper())
        self.values = v1.placeholder(tf.float32)
        self.apply, self.take = self.theirs.apply_grad(self.values, step), self.theirs.take_grad(number)
        self.reduction, self.held = reduction, None

    def gradient(self, random):
        return {self.values: random.standard_normal((ROWS, DIM), np.float32)}

    def add(self, feed):
        self.held = add_dense(self.held, feed[self.values])

    def assert_gives(self, taken, count):
        np.testing.assert_array_equal(reduced(self.held, count, self.reduction), taken)


class Sparse:
    def __init__(self, reduction, step, number):
        self.theirs = v1.SparseConditionalAccumulator(tf.float32, (ROWS, DIM), reduction_type=reduction.upper())
        self.ids, self.values = v1.placeholder(tf.int64), v1.placeholder(tf.float32)
        self.apply = self.theirs.apply_grad(self.ids, self.values, local_step=step)
        self.take = self.theirs.take_grad(number)
        self.reduction, self.held = reduction, None

    def gradient(self, random):
        ids = np.unique(random.integers(ROWS, size=5))
        values = random.standard_normal((len(ids), DIM), np.float32)
        values[0] = 0
        return {self.ids: ids, self.values: values}

    def add(self, feed):
        gradient = RowSums.of(from_rows(feed[self.ids], feed[self.values], rows=ROWS, dim=DIM))
        self.held = gradient if self.held is None else self.held.plus(gradient)

    def assert_gives(self, taken, count):
        np.testing.assert_array_equal(self.held.rows, taken.indices)
        np.testing.assert_array_equal(self.held.reduced(self.reduction), taken.values)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", [Dense, Sparse])
def test_random_calls(kind, reduction, seed):
    random, tally, seen = np.random.default_rng(seed), Tally(), set()
    with tf.Graph().as_default(), v1.Session() as session:
        step, number = v1.placeholder(tf.int64, ()), v1.placeholder(tf.int32, ())
        pair = kind(reduction, step, number)
        set_step, count = pair.theirs.set_global_step(step), pair.theirs.num_accumulated()
        for call in random.choice(["apply", "take", "set"], CALLS, p=[0.75, 0.15, 0.1]):
            near, required = tally.global_step + int(random.integers(-2, 4)), int(random.integers(1, 5))
            if call == "apply":
                feed = pair.gradient(random)
                session.run(pair.apply, {**feed, step: near})
                if not tally.is_stale(near):
                    pair.add(feed)
                seen.add("stale" if tally.is_stale(near) else "added")
                tally = tally.applied(near)
            elif call == "set":
                session.run(set_step, {step: near})
                tally = tally.at_step(near)
            elif tally.can_take(required):
                taken = session.run(pair.take, {number: required}, options=v1.RunOptions(timeout_in_ms=60_000))
                pair.assert_gives(taken, tally.count)
                tally, pair.held = tally.taken(), None
                seen.add("taken")
            else:
                with pytest.raises((tf.errors.DeadlineExceededError, tf.errors.CancelledError)):
                    session.run(pair.take, {number: required}, options=v1.RunOptions(timeout_in_ms=10))
                seen.add("too few")
            assert session.run(count) == tally.count
    assert seen == {"stale", "added", "taken", "too few"}
