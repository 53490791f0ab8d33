"""Small trained Keras models, and what their tables and slots hold according to Keras itself.

`python -m tests.interop.tensorflow.keras_models` writes tests/data/keras again.
"""

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from tests.paths import DATA

LIBRARIES = {"keras3": keras, "keras2": tf_keras, "legacy": tf_keras}

#: name -> (class, settings, our optimizer, our slot -> (the attribute that lists it, its legacy name))
_MS, _MOM, _MG = ("_velocities", "rms"), ("_momentums", "momentum"), ("_average_gradients", "mg")
_MOMENTS = {"momenta": ("_momentums", "m"), "velocities": ("_velocities", "v")}
_ACCUMULATORS = {"accumulators": ("_accumulators", "accumulator")}
OPTIMIZERS = {
    "sgd": ("SGD", {"momentum": 0.9}, "keras_sgd", {"velocity": ("momentums", "momentum")}),
    "adagrad": ("Adagrad", {"initial_accumulator_value": 0.25}, "adagrad", _ACCUMULATORS),
    "ftrl": (
        "Ftrl",
        {"l1_regularization_strength": 2**-10},
        "ftrl",
        {**_ACCUMULATORS, "linears": ("_linears", "linear")},
    ),
    "adam": ("Adam", {}, "adam", _MOMENTS),
    "amsgrad": ("Adam", {"amsgrad": True}, "custom", {**_MOMENTS, "velocity_hat": ("_velocity_hats", "vhat")}),
    "plain_rmsprop": ("RMSprop", {}, "custom", {"ms": _MS}),
    "rmsprop": ("RMSprop", {"momentum": 0.5}, "rmsprop", {"ms": _MS, "mom": _MOM}),
    "centered": (
        "RMSprop",
        {"momentum": 0.5, "centered": True},
        "centered_rmsprop",
        {"ms": _MS, "mom": _MOM, "mg": _MG},
    ),
    "adadelta": (
        "Adadelta",
        {},
        "adadelta",
        {"accumulators": ("_accumulated_grads", "accum_grad"), "updates": ("_accumulated_delta_vars", "accum_var")},
    ),
}


def new_optimizer(library, name, **more):
    module = tf_keras.optimizers.legacy if library == "legacy" else LIBRARIES[library].optimizers
    kind, settings, _, _ = OPTIMIZERS[name]
    return getattr(module, kind)(learning_rate=0.125, **settings, **more)


def new_model(library, item_rows=7, dtype=None):
    """Tables `user`, `frozen` and, in a model of its own, `item`. Returns the model and those layers."""
    k = LIBRARIES[library]
    tables = {
        "user": k.layers.Embedding(9, 4, name="user", dtype=dtype),
        "item": k.layers.Embedding(item_rows, 4, name="item", dtype=dtype),
        "frozen": k.layers.Embedding(5, 4, name="frozen", trainable=False, dtype=dtype),
    }
    ids = k.Input((1,), dtype="int32")
    tower = k.Sequential([k.Input((1,), dtype="int32"), tables["item"]], name="tower")
    joined = k.layers.Concatenate()([tables["user"](ids), tower(ids), tables["frozen"](ids)])
    return k.Model(ids, k.layers.Dense(2, name="head")(k.layers.Flatten()(joined))), tables


def train(model, optimizer):
    """One step, and then other values in every matrix, so that no two slots can pass for each other."""
    model.compile(optimizer, "mse", run_eagerly=True)
    model.train_on_batch(np.array([[1], [2]]), np.ones((2, 2), np.float32))
    scramble(model, model.optimizer)


def scramble(model, optimizer):
    rng = np.random.default_rng(0)
    state = optimizer.variables() if hasattr(optimizer, "get_slot") else optimizer.variables
    for variable in [*model.weights, *state]:
        if len(variable.shape) == 2:
            variable.assign(tf.cast(rng.random(tuple(variable.shape)), variable.dtype))


def widened(variable):
    return np.asarray(variable.numpy(), np.float32)


def expected(model, tables, name, optimizer=None):
    optimizer, arrays = optimizer or model.optimizer, {}
    for table, layer in tables.items():
        (weight,) = layer.weights
        arrays[f"{table}/parameters"] = widened(weight)
        position = next((i for i, other in enumerate(model.trainable_weights) if other is weight), None)
        for slot, (attribute, legacy) in OPTIMIZERS[name][3].items() if position is not None else ():
            is_legacy = hasattr(optimizer, "get_slot")
            variable = optimizer.get_slot(weight, legacy) if is_legacy else getattr(optimizer, attribute)[position]
            arrays[f"{table}/{slot}"] = widened(variable)
    return arrays


def save(model, kind, stem):
    """Save as `.weights.h5`, `.keras`, `.h5` or `.ckpt`, and return the path."""
    path = f"{stem}{kind}"
    if kind == ".ckpt":
        return tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(path)
    (model.save_weights if kind == ".weights.h5" else model.save)(path)
    return path


def write_fixtures(folder):
    folder.mkdir(exist_ok=True)
    for library, name, options, kinds in (
        ("keras3", "centered", {}, (".keras", ".h5", ".ckpt")),
        ("keras3", "sgd", {}, (".weights.h5",)),
        ("keras3", "amsgrad", {"item_rows": 9}, (".weights.h5", ".ckpt")),
        ("keras2", "ftrl", {}, (".weights.h5", ".keras", ".h5")),
        ("legacy", "sgd", {"dtype": "bfloat16"}, (".h5",)),
    ):
        model, tables = new_model(library, **options)
        train(model, new_optimizer(library, name))
        np.savez(folder / f"{library}-{name}.npz", **expected(model, tables, name))
        for kind in kinds:
            save(model, kind, folder / f"{library}-{name}")


if __name__ == "__main__":
    write_fixtures(DATA / "keras")
