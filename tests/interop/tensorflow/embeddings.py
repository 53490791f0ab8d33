"""TensorFlow's own readers and embedding objects, as judges of a checkpoint."""

import numpy as np
import tensorflow as tf
from tensorflow.core.tpu.kernels import sparse_core_layout_pb2
from tensorflow.python.tpu import tpu_embedding_v2

api = tf.tpu.experimental.embedding
v1 = tf.compat.v1

LAYOUTS = "embedding/_sparse_core_table_layouts/.ATTRIBUTES/VARIABLE_VALUE"
OPTIMIZERS = {
    frozenset(): api.SGD,
    frozenset({"accumulators"}): api.Adagrad,
    frozenset({"accumulators", "linears"}): api.FTRL,
    frozenset({"momenta", "velocities"}): api.Adam,
    frozenset({"accumulators", "momenta"}): api.AdagradMomentum,
}


def latest(folder):
    return tf.train.latest_checkpoint(str(folder))


def tensors_in(prefix):
    """Every tensor as (dtype, shape, bytes)."""
    reader = tf.train.load_checkpoint(str(prefix))
    found = {}
    for key, dtype in reader.get_variable_to_dtype_map().items():
        (tensor,) = tf.raw_ops.RestoreV2(prefix=str(prefix), tensor_names=[key], shape_and_slices=[""], dtypes=[dtype])
        values = np.asarray(tensor.numpy(), object if dtype == tf.string else None)
        found[key] = dtype, values.shape, values.tolist() if dtype == tf.string else values.tobytes()
    return found


def by_table(arrays):
    tables = {}
    for key, values in arrays.items():
        table, _, slot = key.rpartition("/")
        tables.setdefault(table, {})[slot] = values
    return tables


def parameters_of(arrays):
    return {key: values for key, values in arrays.items() if key.endswith("/parameters")}


def new_embedding(arrays, kind="serving"):
    """An unbuilt embedding object for these `<table>/<slot>` arrays. It lacks slots that it has no optimizer for."""
    features = []
    for name, slots in by_table(arrays).items():
        optimizer = OPTIMIZERS.get(frozenset(slots) - {"parameters"}, api.SGD)()
        table = api.TableConfig(*slots["parameters"].shape, tf.zeros_initializer(), optimizer, name=name)
        features.append(api.FeatureConfig(table))
    return {"serving": api.TPUEmbeddingForServing, "training": tpu_embedding_v2.TPUEmbedding}[kind](features, None)


def variables_of(embedding):
    return {f"{table}/{slot}": v for table, slots in embedding._variables.items() for slot, v in slots.items()}


def values_of(embedding):
    return {key: variable.numpy() for key, variable in variables_of(embedding).items()}


def filled(arrays, kind="training"):
    embedding = new_embedding(arrays, kind)
    embedding.build()
    for key, variable in variables_of(embedding).items():
        variable.assign(arrays[key])
    return embedding


def restored(folder, arrays, kind="serving", **more):
    """The values that a new object gets from the checkpoint, and the status. It restores first, as SparseCore needs."""
    embedding = new_embedding(arrays, kind)
    status = tf.train.Checkpoint(embedding=embedding, **more).read(latest(folder))
    embedding.build()
    return values_of(embedding), status.expect_partial()


def layouts_in(folder):
    saved = tf.train.load_variable(latest(folder), LAYOUTS)
    return sparse_core_layout_pb2.SparseCoreTableLayouts.FromString(saved)
