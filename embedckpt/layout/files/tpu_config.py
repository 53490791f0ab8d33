"""TensorFlow's TPUEmbeddingConfiguration as a layout."""

from __future__ import annotations

from typing import Any, Literal

from embedckpt.common.errors import RequestError, quoted
from embedckpt.layout.files.proto_reader import read_message, shortest
from embedckpt.layout.files.text import blaming, within
from embedckpt.layout.files.tpu_config_schema import ALGORITHMS, OPAQUE, TPUEmbeddingConfiguration
from embedckpt.layout.hyperparameters import Value, parse_hyperparameters
from embedckpt.layout.layout import Job, Layout
from embedckpt.layout.optimizers import OPTIMIZERS
from embedckpt.layout.placement import Placement
from embedckpt.layout.table import Table

__all__ = ["TPUEmbeddingConfiguration", "layout_of", "parse_config"]

_SHARDINGS: dict[int, Literal["div", "mod"]] = {0: "div", 1: "mod"}
_DISABLED = 2


def parse_config(data: bytes | str, file: str) -> Layout:
    with blaming(file):
        return layout_of(read_message(TPUEmbeddingConfiguration, data, OPAQUE))


def layout_of(config: Any) -> Layout:
    if config.sharding_strategy not in _SHARDINGS:
        raise RequestError(
            "unknown sharding_strategy", expected="DIV_DEFAULT or MOD", found=str(config.sharding_strategy)
        )
    sharding = _SHARDINGS[config.sharding_strategy]
    with within("num_hosts"):
        placement = Placement(sharding, config.num_hosts or 1)
    tables = []
    for table_id, descriptor in enumerate(config.table_descriptor):
        with within(f"table {quoted(descriptor.name[:80])}" if descriptor.name else f"the table with id {table_id}"):
            tables.append(_table(descriptor))
    return Layout(tuple(tables), placement, Job(config.num_hosts, sharding) if config.num_hosts else None)


def _table(descriptor: Any) -> Table:
    shape = descriptor.vocabulary_size, descriptor.dimension
    if not descriptor.HasField("optimization_parameters"):
        return Table(descriptor.name, *shape)
    parameters = descriptor.optimization_parameters
    algorithm = parameters.WhichOneof("algorithm")
    if algorithm not in ALGORITHMS:
        raise RequestError(
            f"TensorFlow has no Load or Retrieve op for {algorithm}" if algorithm else "it names no known algorithm",
            expected=f"one of {', '.join(ALGORITHMS)}",
            remedy='describe the table in a TOML layout, with optimizer = "custom" and its custom_slots',
        )
    _, optimizer, fields = ALGORITHMS[algorithm]
    # proto3 leaves out a setting that is 0 or false, and the job ran with that value.
    names = [field.split()[-1] for field in fields]
    settings = _common_settings(parameters) | {name: getattr(getattr(parameters, algorithm), name) for name in names}
    return Table(
        descriptor.name,
        *shape,
        optimizer,
        parse_hyperparameters(OPTIMIZERS[optimizer], {name: shortest(value) for name, value in settings.items()}),
        gradient_accumulation=parameters.gradient_accumulation_status != _DISABLED,
    )


def _common_settings(parameters: Any) -> dict[str, Value]:
    """The settings that any algorithm can have, where they are in force."""
    settings: dict[str, Value] = {}
    if parameters.learning_rate.HasField("constant"):
        settings["learning_rate"] = parameters.learning_rate.constant
    for what, limits in (("weight", parameters.clipping_limits), ("gradient", parameters.gradient_clipping_limits)):
        for side, end in (("lower", "min"), ("upper", "max")):
            if limits.HasField(side):
                settings[f"clip_{what}_{end}"] = getattr(limits, side).value
    for name in ("weight_decay_factor", "multiply_weight_decay_factor_by_learning_rate"):
        if value := getattr(parameters, name):
            settings[name] = value
    if parameters.simulated_quantization.enabled:
        settings["simulated_quantization"] = True
    return settings
