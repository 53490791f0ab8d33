"""Edited checkpoints, restored by Orbax into NNX models of the new shape."""

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

import embedckpt
from tests.checkpoints import assert_same_bits
from tests.edited import expected_after, write_edits
from tests.interop.jax.test_convert import Job, spec_in

BEFORE = [("a", 40, 3, "ftrl"), ("b", 200, 5, "ftrl"), ("c", 9, 8, "ftrl"), ("d", 30, 11, "sgd"), ("e", 7, 2, "ftrl")]
AFTER = [("a", 300, 3, "ftrl"), ("b2", 61, 5, "ftrl"), ("c", 9, 8, "adagrad"), ("d", 30, 11, "ftrl")]
SETTINGS = {"learning_rate": 0.05, "l1": 0.01}
EDITS = {
    "a": {"rows": 300, "new_rows": "zeros"},
    "b": {"old_vocabulary": range(200), "new_vocabulary": range(210, 27, -3), "new_rows": "zeros", "rename": "b2"},
    "c": {"optimizer": "adagrad", "hyperparameters": {"learning_rate": 0.1, "initial_accumulator_value": 0.3}},
    "d": {"optimizer": "ftrl", "hyperparameters": SETTINGS},
    "e": {"drop": True},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    job = Job(BEFORE, 2, 4).trained()
    return job.save(tmp_path_factory.mktemp("edits") / "in"), expected_after(job.logical(), **EDITS)


def shapes(spec):
    """What a model derives from its tables. Id limits and the optimizer's unstated defaults are left out."""
    fields = "vocab_size", "padded_vocab_size", "padded_embedding_dim", "row_offset_in_shard", "shard_rotation"
    return {
        (stack.stack_name, table.table_name): (
            *(stack.stack_vocab_size, stack.total_sample_count, table.optimizer.type, table.optimizer.learning_rate),
            *(getattr(table, field) for field in fields),
            *((feature.row_offset, feature.col_offset, feature.col_shift) for feature in table.feature_specs),
        )
        for stack in spec.stacked_table_specs
        for table in stack.table_specs
    }


@pytest.mark.parametrize("way", ["direct", "npz", "store", "other topology", "like"])
def test_a_model_of_the_new_shape_restores_it(tmp_path, saved, way):
    (source, expected), edits, output = saved, write_edits(tmp_path, **EDITS), tmp_path / "out"
    job = Job(AFTER, *((4, 2) if way in ("other topology", "like") else (2, 4)))
    if way in ("npz", "store"):
        embedckpt.convert(source, tmp_path / way, edits=edits, to=way)
        (embedckpt.retrieve if way == "store" else embedckpt.convert)(tmp_path / way, output, to="orbax")
    elif way == "like":
        embedckpt.convert(source, output, edits=edits, like=job.save(tmp_path / "fresh"))
    else:
        topology = {} if way == "direct" else {"num_devices": 4, "cores_per_device": 2}
        embedckpt.convert(source, output, edits=edits, **topology)
    found, expected = job.restore(output).logical(), dict(expected)
    # The spec records its settings as float32.
    np.testing.assert_allclose(found.pop("d/linears"), expected.pop("d/linears"), rtol=1e-6)
    assert_same_bits(found, expected)
    assert shapes(spec_in(output)) == shapes(job.spec)


def test_a_plain_tree_is_cast_and_grown(tmp_path):
    tree = {"item": {"parameters": np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)}, "bias": np.ones(2)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "in", tree)
    edits = write_edits(tmp_path, item={"rows": 6, "new_rows": "zeros", "dtype": "bfloat16", "rename": "thing"})
    embedckpt.convert(tmp_path / "in", tmp_path / "out", edits=edits)
    (step,) = (path for path in (tmp_path / "out").iterdir() if path.is_dir())
    with ocp.StandardCheckpointer() as checkpointer:
        found = checkpointer.restore(step)
    grown = np.concatenate([tree["item"]["parameters"], np.zeros((2, 3))]).astype(ml_dtypes.bfloat16)
    assert found.keys() == {"thing", "bias"}
    assert_same_bits({"thing": np.asarray(found["thing"]["parameters"])}, {"thing": grown})
