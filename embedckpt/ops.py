"""Functions shaped like TensorFlow's TPU embedding ops, on NumPy arrays and a store.

Each Load or Retrieve function handles one shard of one table. After the store come the op's own inputs, and
its attributes as keywords:

- `num_shards` must be the store's, and `shard_id` one of them. Arrays are [rows of that shard, dim].
- Exactly one of `table_id` (a position in the layout) and `table_name` chooses the table.
- `config`, if given, is a TPUEmbeddingConfiguration, binary or text, and must agree with the store.

A Load is one commit. Loads of different shards or tables can run at once, in any processes.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from embedckpt.common.dtypes import Array
from embedckpt.operations.shard_arrays import ShardChoice, load_shard, retrieve_shard
from embedckpt.optimizers.ftrl_op import FtrlResult, xla_sparse_dense_matmul_grad_with_ftrl_and_csr_input
from embedckpt.storage.location import PathLike

__all__ = [
    "CenteredRMSPropParameters",
    "FTRLParameters",
    "FrequencyEstimatorParameters",
    "FtrlResult",
    "MomentumParameters",
    "MomentumParametersGradAccumDebug",
    "load_tpu_embedding_centered_rms_prop_parameters",
    "load_tpu_embedding_frequency_estimator_parameters",
    "load_tpu_embedding_ftrl_parameters",
    "load_tpu_embedding_momentum_parameters",
    "load_tpu_embedding_momentum_parameters_grad_accum_debug",
    "load_tpu_embedding_parameters",
    "retrieve_tpu_embedding_centered_rms_prop_parameters",
    "retrieve_tpu_embedding_frequency_estimator_parameters",
    "retrieve_tpu_embedding_ftrl_parameters",
    "retrieve_tpu_embedding_momentum_parameters",
    "retrieve_tpu_embedding_momentum_parameters_grad_accum_debug",
    "retrieve_tpu_embedding_parameters",
    "xla_sparse_dense_matmul_grad_with_ftrl_and_csr_input",
]


class MomentumParameters(NamedTuple):
    parameters: Array
    momenta: Array


class MomentumParametersGradAccumDebug(NamedTuple):
    parameters: Array
    momenta: Array
    gradient_accumulators: Array


class CenteredRMSPropParameters(NamedTuple):
    parameters: Array
    ms: Array
    mom: Array
    mg: Array


class FrequencyEstimatorParameters(NamedTuple):
    parameters: Array
    last_hit_step: Array


class FTRLParameters(NamedTuple):
    parameters: Array
    accumulators: Array
    linears: Array


def load_tpu_embedding_parameters(
    store: PathLike,
    slots: Mapping[str, Array],
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> None:
    """Load a shard of a table of any optimizer. `slots` are exactly its slots, and maybe `gradient_accumulators`."""
    load_shard(store, slots, ShardChoice(num_shards, shard_id, table_id, table_name, config))


def retrieve_tpu_embedding_parameters(
    store: PathLike,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
    grad_accum_debug: bool = False,
) -> dict[str, Array]:
    """A shard's slots by name, in the op's order; with `grad_accum_debug`, `gradient_accumulators` last."""
    return retrieve_shard(store, ShardChoice(num_shards, shard_id, table_id, table_name, config), grad_accum_debug)


def load_tpu_embedding_momentum_parameters(
    store: PathLike,
    parameters: Array,
    momenta: Array,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> None:
    """`LoadTPUEmbeddingMomentumParameters`."""
    slots = MomentumParameters(parameters, momenta)._asdict()
    load_shard(store, slots, ShardChoice(num_shards, shard_id, table_id, table_name, config, "momentum"))


def retrieve_tpu_embedding_momentum_parameters(
    store: PathLike,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> MomentumParameters:
    """`RetrieveTPUEmbeddingMomentumParameters`."""
    choice = ShardChoice(num_shards, shard_id, table_id, table_name, config, "momentum")
    return MomentumParameters(**retrieve_shard(store, choice, grad_accum_debug=False))


def load_tpu_embedding_momentum_parameters_grad_accum_debug(
    store: PathLike,
    parameters: Array,
    momenta: Array,
    gradient_accumulators: Array,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> None:
    """`LoadTPUEmbeddingMomentumParametersGradAccumDebug`."""
    slots = MomentumParametersGradAccumDebug(parameters, momenta, gradient_accumulators)._asdict()
    load_shard(store, slots, ShardChoice(num_shards, shard_id, table_id, table_name, config, "momentum"))


def retrieve_tpu_embedding_momentum_parameters_grad_accum_debug(
    store: PathLike,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> MomentumParametersGradAccumDebug:
    """`RetrieveTPUEmbeddingMomentumParametersGradAccumDebug`."""
    choice = ShardChoice(num_shards, shard_id, table_id, table_name, config, "momentum")
    return MomentumParametersGradAccumDebug(**retrieve_shard(store, choice, grad_accum_debug=True))


def load_tpu_embedding_centered_rms_prop_parameters(
    store: PathLike,
    parameters: Array,
    ms: Array,
    mom: Array,
    mg: Array,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> None:
    """`LoadTPUEmbeddingCenteredRMSPropParameters`."""
    slots = CenteredRMSPropParameters(parameters, ms, mom, mg)._asdict()
    load_shard(store, slots, ShardChoice(num_shards, shard_id, table_id, table_name, config, "centered_rmsprop"))


def retrieve_tpu_embedding_centered_rms_prop_parameters(
    store: PathLike,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> CenteredRMSPropParameters:
    """`RetrieveTPUEmbeddingCenteredRMSPropParameters`."""
    choice = ShardChoice(num_shards, shard_id, table_id, table_name, config, "centered_rmsprop")
    return CenteredRMSPropParameters(**retrieve_shard(store, choice, grad_accum_debug=False))


def load_tpu_embedding_frequency_estimator_parameters(
    store: PathLike,
    parameters: Array,
    last_hit_step: Array,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> None:
    """`LoadTPUEmbeddingFrequencyEstimatorParameters`."""
    slots = FrequencyEstimatorParameters(parameters, last_hit_step)._asdict()
    load_shard(store, slots, ShardChoice(num_shards, shard_id, table_id, table_name, config, "frequency_estimator"))


def retrieve_tpu_embedding_frequency_estimator_parameters(
    store: PathLike,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> FrequencyEstimatorParameters:
    """`RetrieveTPUEmbeddingFrequencyEstimatorParameters`."""
    choice = ShardChoice(num_shards, shard_id, table_id, table_name, config, "frequency_estimator")
    return FrequencyEstimatorParameters(**retrieve_shard(store, choice, grad_accum_debug=False))


def load_tpu_embedding_ftrl_parameters(
    store: PathLike,
    parameters: Array,
    accumulators: Array,
    linears: Array,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> None:
    """`LoadTPUEmbeddingFTRLParameters`."""
    slots = FTRLParameters(parameters, accumulators, linears)._asdict()
    load_shard(store, slots, ShardChoice(num_shards, shard_id, table_id, table_name, config, "ftrl"))


def retrieve_tpu_embedding_ftrl_parameters(
    store: PathLike,
    *,
    num_shards: int,
    shard_id: int,
    table_id: int = -1,
    table_name: str = "",
    config: bytes | str = "",
) -> FTRLParameters:
    """`RetrieveTPUEmbeddingFTRLParameters`."""
    choice = ShardChoice(num_shards, shard_id, table_id, table_name, config, "ftrl")
    return FTRLParameters(**retrieve_shard(store, choice, grad_accum_debug=False))
