"""Save one FTRL table of random values from 8 devices of 4 SparseCores, as jax-tpu-embedding and Orbax do.

Usage: save_sparsecore.py FOLDER ROWS DIM sharded|whole. A sharded array has a chunk per device; a whole one, as the
official converter writes it, is one chunk.
"""

import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

DEVICES, CORES, BATCH = 8, 4, 1024


def main(folder: str, rows: int, dim: int, is_sharded: bool) -> None:
    table = embedding_spec.TableSpec(
        name="item",
        vocabulary_size=rows,
        embedding_dim=dim,
        initializer=jax.nn.initializers.zeros,
        optimizer=embedding_spec.FTRLOptimizerSpec(0.1),
        combiner="sum",
    )
    features = [
        embedding_spec.FeatureSpec(name="ids", table_spec=table, input_shape=(BATCH, 1), output_shape=(BATCH, dim))
    ]
    embedding.prepare_feature_specs_for_training(features, DEVICES, CORES)
    spec = embedding.create_proto_from_feature_specs(features, DEVICES, CORES)
    [stack] = spec.stacked_table_specs
    by_rows = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.sharding.PartitionSpec("x"))
    rng = np.random.default_rng(0)

    def values(low: float) -> jax.Array:
        array = rng.random((stack.stack_vocab_size, stack.stack_embedding_dim), np.float32)
        array += np.float32(low)
        return jax.device_put(array, by_rows if is_sharded else jax.devices()[0])

    variable = {"table": values(-0.5), "slot": {"accumulator": values(0.1), "linear": values(-0.5)}}
    items = ocp.args.Composite(
        model=ocp.args.StandardSave({"embedding_layer": {"embedding_table": {"value": {stack.stack_name: variable}}}}),
        optimizer=ocp.args.StandardSave({"step": {"value": jax.numpy.uint32(1)}}),
        embedding_spec=ocp.args.ProtoSave(spec),
    )
    with checkpoint_utils.create_checkpoint_manager(
        cp_path=folder, cp_options=ocp.CheckpointManagerOptions()
    ) as manager:
        manager.save(1, args=items)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "sharded")
