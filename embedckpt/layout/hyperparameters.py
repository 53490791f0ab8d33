"""The names and types of hyperparameters, whichever framework's spelling they arrive in."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

from embedckpt.common.errors import RequestError, quoted, suggestion
from embedckpt.layout.optimizers import Optimizer, squashed

Value: TypeAlias = float | bool
Hyperparameters: TypeAlias = Mapping[str, Value]

#: It changes what `linears` means, so it belongs to the table and not to a training run.
MULTIPLY_LINEAR = "multiply_linear_by_learning_rate"

#: What a table of any optimizer can set. `initial_<slot>` can be set for each of its slots too.
COMMON = (
    "learning_rate",
    "clip_weight_min",
    "clip_weight_max",
    "clip_gradient_min",
    "clip_gradient_max",
    "weight_decay_factor",
    "multiply_weight_decay_factor_by_learning_rate",
    "simulated_quantization",
)

FLAGS = frozenset(
    {
        MULTIPLY_LINEAR,
        "allow_zero_accumulator",
        "hard_limit_min_benefit",
        "mdl_regularize",
        "multiply_weight_decay_factor_by_learning_rate",
        "simulated_quantization",
        "use_nesterov",
        "use_non_lazy_adam",
        "use_sum_inside_sqrt",
    }
)

#: How the names of limits begin. Only a limit can be infinite.
_LIMITS = ("clip_", "max_", "mdl_hard_limit", "outlier_threshold")

_ALIASES = {
    "lr": ("learning_rate",),
    "lrpower": ("learning_rate_power",),
    "l1regularizationstrength": ("l1",),
    "l2regularizationstrength": ("l2",),
    "multiplylinearbylr": (MULTIPLY_LINEAR,),
    "nesterov": ("use_nesterov",),
    "decay": ("rho",),
    "eps": ("epsilon",),
    "weightdecay": ("weight_decay_factor",),
    "initialaccumulatorvalue": ("initial_accumulators", "initial_accumulator", "initial_v"),
    "initiallinearvalue": ("initial_linears",),
    "initialmomentumvalue": ("initial_momenta",),
    "initiallocalstepvalue": ("initial_local_step",),
}
_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def names_for(optimizer: Optimizer) -> tuple[str, ...]:
    return (*COMMON, *optimizer.settings, *(f"initial_{slot}" for slot in optimizer.slots))


def canonical_name(optimizer: Optimizer, spelling: str) -> str | None:
    """Our name for a hyperparameter of this optimizer, or None if it has no such thing."""
    if spelling in names_for(optimizer):
        return spelling
    key = squashed(spelling)
    aliases = _ALIASES.get(key, ())
    return next((name for name in names_for(optimizer) if squashed(name) == key or name in aliases), None)


def parse_hyperparameters(optimizer: Optimizer, given: Mapping[str, object]) -> dict[str, Value]:
    """Check what a user wrote, as values or as text, and give it our names."""
    parsed: dict[str, Value] = {}
    for spelling, value in given.items():
        name = canonical_name(optimizer, spelling)
        if name is None:
            raise RequestError(
                f"{optimizer.name} has no hyperparameter {quoted(spelling)}",
                remedy=suggestion(spelling.lower(), names_for(optimizer)),
            )
        if name in parsed:
            raise RequestError(f"hyperparameter {quoted(name)} is given twice", remedy="keep one of them")
        parsed[name] = _parse_value(name, value)
    return parsed


def truth_of(text: str) -> bool | None:
    """What `true`, `No`, `1` and the like mean."""
    return _TRUTH.get(text.strip().lower())


def _parse_value(name: str, value: object) -> Value:
    text = str(value)
    if name in FLAGS and (truth := truth_of(text)) is not None:
        return truth
    if name not in FLAGS:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if math.isfinite(number) or (math.isinf(number) and name.startswith(_LIMITS)):
            return number
    raise RequestError(
        f"hyperparameter {quoted(name)} has a value of the wrong kind",
        expected="true or false" if name in FLAGS else "a finite number",
        found=quoted(str(value)),
    )
