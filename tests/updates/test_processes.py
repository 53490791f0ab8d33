"""Real processes: at the same time, and killed at each point that matters."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import embedckpt
from tests.checkpoints import assert_same_bits
from tests.updates.stores import Store

APPLIER = """
import sys, embedckpt
store, gradient, worker = sys.argv[1:]
print(flush=True)
sys.stdin.read()
for number in range(10):
    for key in (f"{worker} {number}", f"shared {number}"):
        embedckpt.accumulator_apply(store, gradient, table_name="t", local_step=0, once=key)
"""

KILLED = """
import os, signal, sys
from embedckpt_cli.main import run
name, when, *arguments = sys.argv[1:]
real = getattr(os, name)
def fatal(*given, **named):
    if when == "after":
        real(*given, **named)
    os.kill(os.getpid(), signal.SIGKILL)
setattr(os, name, fatal)
run(arguments)
"""

#: While the first new file is made durable, just before the manifest is swapped, and just after.
MOMENTS = [("fsync", "before", False), ("replace", "before", False), ("replace", "after", True)]


def killed(name, when, *arguments):
    command = [sys.executable, "-c", KILLED, name, when, *map(str, arguments)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL


def test_concurrent_applies_all_count_and_a_shared_key_counts_once(tmp_path):
    store = Store(tmp_path)
    gradient = store.save(row_ids=[7], gradients=np.ones((1, 3)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", APPLIER, store.path, gradient, name], **pipes) for name in "abc"]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    embedckpt.update(store.path, store.batch())
    for worker in workers:
        with worker:
            assert worker.wait() == 0
    output = tmp_path / "sum.npz"
    report = embedckpt.accumulator_take(store.path, table_name="t", num_required=1, reduction="sum", output=output)
    assert (report.gradients, np.load(output)["gradients"].tolist()) == (40, [[40, 40, 40]])
    assert_same_bits(store.retrieved(), store.model)
    store.assert_tidy()


@pytest.mark.parametrize(("name", "when", "is_committed"), MOMENTS)
def test_a_killed_update_is_all_or_nothing_and_is_retried_once(tmp_path, name, when, is_committed):
    store = Store(tmp_path)
    batches = [store.batch(40), store.batch()]
    killed(name, when, "update", store.path, *batches, "--once", "job")
    assert_same_bits(store.retrieved(), store.model if is_committed else dict(np.load(store.initial)))
    assert bool(embedckpt.update(store.path, batches, once="job").already_applied) == is_committed
    assert_same_bits(store.retrieved(), store.model)
    store.assert_tidy()


@pytest.mark.parametrize(("name", "when", "is_committed"), MOMENTS)
def test_a_killed_take_loses_nothing(cli, tmp_path, name, when, is_committed):
    store = Store(tmp_path)
    gradient, output = np.full((1, 3), 0.5, np.float32), tmp_path / "out.npz"
    embedckpt.accumulator_apply(store.path, store.save(row_ids=[7], gradients=gradient), table_name="t", local_step=0)
    take = "accumulator", "take", store.path, "--table-name=t", "--num-required=1", "--update", "--output", output
    killed(name, when, *take)
    assert output.exists() == (name == "replace")
    cli(*take, "--overwrite", code=int(is_committed))
    store.step([7], gradient)
    np.testing.assert_array_equal(np.load(output)["gradients"], gradient)
    assert_same_bits(store.retrieved(), store.model)
    cli("compact", store.path)  # a take that finds too few is not a writer, and only writers tidy up
    store.assert_tidy()
