"""Buffers from real jax-tpu-embedding preprocessing, through the op and through `update`."""

import jax
import numpy as np
import pytest
from google.protobuf import text_format
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking

import embedckpt
from embedckpt.ops import xla_sparse_dense_matmul_grad_with_ftrl_and_csr_input

ROWS, DIM, IDS_PER_SAMPLE, RATE = {"a": 1001, "b": 333}, 8, 6, 0.1
INITIAL = {"parameters": 0.5, "accumulators": 0.1, "linears": 0.2}


def stacked_features(devices, cores, samples, most_ids):
    features = []
    for name, rows in ROWS.items():
        optimizer = embedding_spec.FTRLOptimizerSpec(RATE)
        table = embedding_spec.TableSpec(
            name=name,
            vocabulary_size=rows,
            embedding_dim=DIM,
            initializer=jax.nn.initializers.zeros,
            optimizer=optimizer,
            combiner="sum",
        )
        shapes = {"input_shape": (samples, IDS_PER_SAMPLE), "output_shape": (samples, DIM)}
        features.append(embedding_spec.FeatureSpec(name=name, table_spec=table, **shapes))
    limits = dict.fromkeys(
        ("stack_to_max_ids_per_partition", "stack_to_max_unique_ids_per_partition"), lambda *_: most_ids
    )
    table_stacking.stack_tables(features, list(ROWS), devices, cores, **limits)
    return features


def expected_weights(rows, ids, activations):
    g = np.zeros((rows, DIM))
    np.add.at(g, ids, activations[:, None])
    w, a, z = INITIAL.values()
    root = np.sqrt(a + g * g)
    stepped = -(z + g - (root - np.sqrt(a)) * w / RATE) / (root / RATE)
    return np.where(np.isin(np.arange(rows), ids)[:, None], stepped, w)


@pytest.mark.parametrize("has_axis", [False, True])
@pytest.mark.parametrize("minibatching", ["off", "one", "several"])
@pytest.mark.parametrize(("devices", "cores"), [(1, 4), (4, 2), (8, 4)])
def test_a_step(tmp_path, devices, cores, minibatching, has_axis):
    random, shards = np.random.default_rng(0), devices * cores
    samples = 4 * shards * shards
    features = stacked_features(devices, cores, samples, 40 if minibatching == "several" else 256)
    ids = [random.integers(rows, size=(samples, IDS_PER_SAMPLE), dtype=np.int32) for rows in ROWS.values()]
    activations = random.standard_normal((len(ROWS), samples, DIM), np.float32)
    made, _ = embedding.preprocess_sparse_dense_matmul_input(
        ids,
        None,
        features,
        devices,
        devices,
        num_sc_per_device=cores,
        has_leading_dimension=has_axis,
        enable_minibatching=minibatching != "off",
    )
    assert (np.max(made.num_minibatches) > 1) == (minibatching == "several")
    ((stack, pointers),) = made.lhs_row_pointers.items()
    by_core = activations.reshape(len(ROWS), shards, -1, DIM).swapaxes(0, 1)
    arrays = {
        "row_pointers": pointers,
        "sorted_sample_ids": made.lhs_sample_ids[stack],
        "sorted_token_ids": made.lhs_embedding_ids[stack],
        "sorted_gains": made.lhs_gains[stack],
        "activation_gradients": by_core.reshape((devices, -1, DIM) if has_axis else (-1, DIM)),
    }
    expected = dict(zip(ROWS, map(expected_weights, ROWS.values(), ids, activations), strict=True))

    padded = features[0].table_spec.stacked_table_spec.stack_vocab_size
    weights, _, _ = xla_sparse_dense_matmul_grad_with_ftrl_and_csr_input(
        *arrays.values(),
        jax.numpy.float32(RATE),
        *(jax.numpy.full((padded, DIM), value) for value in INITIAL.values()),
        made.num_minibatches,
        *(False, 0, -0.5, 0, 0, stack),
        cores_per_device=cores,
        pointers="relative" if minibatching == "off" else "absolute",
    )
    for feature in features:
        row, place = np.arange(ROWS[feature.name]), feature.id_transformation
        physical = (row + place.col_shift) % shards * (padded // shards) + row // shards + place.col_offset // shards
        np.testing.assert_allclose(weights[physical], expected[feature.name], atol=1e-4)

    store, spec, initial, batch, out = (tmp_path / n for n in ("store", "spec.pbtxt", "in.npz", "batch.npz", "out.npz"))
    spec.write_text(text_format.MessageToString(embedding.create_proto_from_feature_specs(features, devices, cores)))
    np.savez(initial, **{f"{t}/{s}": np.full((n, DIM), v, "f4") for t, n in ROWS.items() for s, v in INITIAL.items()})
    np.savez_compressed(
        batch,
        **arrays,
        num_minibatches_per_physical_sparse_core=made.num_minibatches,
        enable_minibatching=minibatching != "off",
    )
    embedckpt.configure(store, layout=spec, num_devices=devices, cores_per_device=cores)
    embedckpt.load(store, initial)
    embedckpt.update(store, batch)
    embedckpt.retrieve(store, out)
    with np.load(out) as found:
        for name in ROWS:
            np.testing.assert_allclose(found[f"{name}/parameters"], expected[name], atol=1e-4)
