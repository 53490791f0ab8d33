"""Edited checkpoints, restored by TensorFlow into models of the new shape, and stepped by its FTRL kernel."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import embedckpt
from tests.checkpoints import Case, assert_same_bits
from tests.edited import arrays_of, expected_after, write_edits
from tests.interop.tensorflow.embeddings import latest, layouts_in, restored, v1
from tests.interop.tensorflow.test_convert import assert_restores_from_cores, stacker_layouts

FTRL = {"learning_rate": 0.25, "l1": 0.01, "l2": 0.5, "beta": 2.0}


def remap(rows):
    new = [*np.random.default_rng(0).permutation(rows - 1)[3:], *range(rows, rows + 40)]
    return {"old_vocabulary": range(rows - 1), "new_vocabulary": new, "oov_before": 1, "new_rows": "mean"}


def convert(source, folder, tables, through, **options):
    """Straight to TensorFlow's format, or by way of a file or a store."""
    edits = write_edits(folder, **tables)
    embedckpt.convert(source, folder / through, edits=edits, to=through, **options)
    if through != "tf":
        (embedckpt.retrieve if through == "store" else embedckpt.convert)(folder / through, folder / "tf", to="tf")
    return folder / "tf"


@pytest.fixture(params=["tf", "npz", "store"])
def through(request):
    return request.param


@pytest.mark.parametrize("kind", ["training", "serving"])
def test_mid_level(tmp_path, through, kind):
    case = Case("tf2-mid-level")
    tables = {
        "video": {**remap(103), "optimizer": "ftrl", "hyperparameters": FTRL, "rename": "clip/new"},
        "user": {"rows": 50, "new_rows": "normal", "stddev": 0.1, "seed": 3, "optimizer": "adagrad"},
        "weekend": {"drop": True},
    }
    expected = expected_after(case.expected, **tables)
    found, status = restored(convert(case.path, tmp_path, tables, through), expected, kind)
    assert_same_bits(found, expected)
    status.assert_existing_objects_matched()


def test_sparsecore_stacks_are_the_stackers(tmp_path, through):
    case = Case("sparsecore-stacked")
    tables = {
        "user": {**remap(103), "hyperparameters": FTRL, "rename": "buyer"},
        "item_id": {"rows": 100, "truncate": True},
        "country": {"optimizer": "adagrad"},
    }
    output, expected = convert(case.path, tmp_path, tables, through), expected_after(case.expected, **tables)
    assert_restores_from_cores(output, expected)
    found = layouts_in(output).tables
    usage = {each.table_name: (each.per_sparse_core_batch_size * 4, each.num_features) for each in found}
    assert list(found) == stacker_layouts(expected, 4, 4, usage)


def test_mod_partitions_under_embedding_lookup(tmp_path, through):
    case = Case("tf1-mod-sharded")
    ((name, facts),) = case.facts["tables"].items()
    tables = {name: {**remap(facts["rows"]), "optimizer": "ftrl", "hyperparameters": FTRL, "rename": "new"}}
    options = embedckpt.SourceOptions(layout=case.config)
    output = convert(case.path, tmp_path, tables, through, source_options=options)
    expected = expected_after(case.expected, **tables)
    shape = expected["new/parameters"].shape
    with tf.Graph().as_default(), v1.Session() as session:
        partitioner, lookups = v1.fixed_size_partitioner(case.facts["hosts"]), {}
        for slot, key in {"parameters": "new", "accumulators": "new/Ftrl", "linears": "new/Ftrl_1"}.items():
            variable = v1.get_variable(key, shape, partitioner=partitioner)
            lookups[f"new/{slot}"] = v1.nn.embedding_lookup(variable, np.arange(shape[0]), "mod")
        v1.train.Saver().restore(session, latest(output))
        assert_same_bits(session.run(lookups), expected)


def test_a_keras_layer_grows_with_its_optimizer(tmp_path):
    def trained(rows):
        model = tf_keras.Sequential([tf_keras.layers.Embedding(rows, 3, name="item")])
        optimizer = tf_keras.optimizers.legacy.Adagrad(0.1)
        optimizer.apply_gradients([(tf.random.normal((rows, 3)), model.weights[0])])
        slots = model.weights[0], optimizer.get_slot(model.weights[0], "accumulator")
        return tf.train.Checkpoint(model=model, optimizer=optimizer), slots

    (old, before), (new, after) = trained(5), trained(8)
    path = old.write(str(tmp_path / "old"))
    (table,) = embedckpt.inspect(path).tables
    options = embedckpt.SourceOptions(tables=[table.name])
    output = convert(path, tmp_path, {table.name: {"rows": 8, "new_rows": "zeros"}}, "tf", source_options=options)
    new.read(latest(output)).assert_consumed()
    for was, now, initial in zip(before, after, (0, 0.1), strict=True):
        assert np.array_equal(now, np.concatenate([was, np.full((3, 3), initial, np.float32)]))


@pytest.mark.parametrize("multiply", [False, True])
@pytest.mark.parametrize("more", [{}, {"l1": 0.3}, {"l1": 0.3, "l2": 0.2, "beta": 0.7, "learning_rate_power": -0.3}])
@pytest.mark.parametrize("translated", [False, True])
def test_the_ftrl_kernel_leaves_the_weights_in_place(tmp_path, multiply, more, translated):
    case, mode = Case("tf2-mid-level"), "multiply_linear_by_learning_rate"
    given = {"learning_rate": 0.1, **more, mode: multiply != translated}
    edit = {"optimizer": "ftrl", "hyperparameters": given, "rows": 150, "new_rows": "normal", "stddev": 1, "seed": 1}
    output = convert(case.path, tmp_path, {"video": edit}, "tf")
    if translated:
        edits = write_edits(tmp_path, video={"hyperparameters": {mode: multiply}})
        output = embedckpt.convert(output, tmp_path / "translated", edits=edits).output
    arrays = arrays_of(output)
    variables = [tf.Variable(arrays[f"video/{slot}"]) for slot in ("parameters", "accumulators", "linears")]
    tf.raw_ops.ResourceSparseApplyFtrl(
        **dict(zip(("var", "accum", "linear"), (variable.handle for variable in variables), strict=True)),
        grad=tf.zeros((150, 5)),
        indices=tf.range(150),
        lr=0.1,
        l1=float(more.get("l1", 0)),
        l2=more.get("l2", 0) + more.get("beta", 0) / (2 * 0.1),
        lr_power=more.get("learning_rate_power", -0.5),
        multiply_linear_by_lr=multiply,
    )
    np.testing.assert_allclose(variables[0], arrays["video/parameters"], rtol=1e-6, atol=1e-7)
