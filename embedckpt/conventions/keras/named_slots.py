"""Matching slots to variables by name, as old `.h5` files and TensorFlow checkpoints allow.

Three spellings: `Ftrl/user/embeddings/linear` (legacy optimizers), `Ftrl/linear/user/embeddings` (tf-keras) and
`ftrl/user_embeddings_linear` (Keras 3).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from embedckpt.conventions.keras.optimizers import KerasOptimizer, kind_named
from embedckpt.conventions.keras.variables import Doubt, State
from embedckpt.formats.base import Tensor
from embedckpt.layout.optimizers import PARAMETERS
from embedckpt.layout.table import MAX_NAME_LENGTH

#: A tensor, and the name that its variable gave itself.
Named: TypeAlias = tuple[Tensor, str]


@dataclass(frozen=True, slots=True)
class Claim:
    """A tensor that is this slot of a variable, under Keras's name."""

    optimizer: KerasOptimizer
    slot: str
    key: str


def states_by_name(
    variables: Sequence[Named],
    optimizers: Sequence[tuple[KerasOptimizer, Sequence[Named]]],
    linked: Mapping[str, Sequence[Claim]] | None = None,
) -> dict[str, State | Doubt]:
    """The state of each variable that has any, by its key. `linked` are the claims that need no matching."""
    owners: defaultdict[tuple[str, tuple[int, ...]], list[str]] = defaultdict(list)
    for tensor, name in variables:
        flat = name.replace("/", "_")
        for spelling in {name, flat, f"{flat}_0"}:  # Keras 3 keeps the `:0` of a plain tf.Variable as `_0`
            owners[spelling, tensor.shape].append(tensor.key)
    claims = defaultdict(list, {key: list(found) for key, found in (linked or {}).items()})
    strays: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for optimizer, slots in optimizers:
        for tensor, name in slots:
            readings = [reading for reading in _readings(name) if reading[1] and (reading[0], tensor.shape) in owners]
            owner, slot, scope = max(readings, key=lambda reading: len(reading[0]), default=(None, "", ""))
            if owner is None or len(owners[owner, tensor.shape]) > 1:
                strays[tensor.shape].append(tensor.key)
            else:
                claims[owners[owner, tensor.shape][0]].append(Claim(in_scope(optimizer, scope), slot, tensor.key))
    states = {key: _state(found) for key, found in claims.items()}
    for tensor, _ in variables:
        if tensor.key not in states and tensor.shape in strays:
            states[tensor.key] = Doubt("their names lead to no single variable", strays[tensor.shape])
    return states


def _readings(name: str) -> Iterator[tuple[str, str, str]]:
    """Every (variable, slot, scope of the optimizer) that a slot's name can be split into."""
    parts = name[:MAX_NAME_LENGTH].split("/")
    for start in range(len(parts)):
        yield "/".join(parts[start:-1]), parts[-1], "/".join(parts[:start])
        yield "/".join(parts[start + 1 :]), parts[start], "/".join(parts[:start])
    words = parts[-1].split("_")
    for cut in range(1, len(words)):
        yield "_".join(words[:cut]), "_".join(words[cut:]), "/".join(parts[:-1])


def in_scope(optimizer: KerasOptimizer, scope: str) -> KerasOptimizer:
    """An optimizer that nothing else identifies is told by its default name, which its variables' names start with."""
    if optimizer != KerasOptimizer():
        return optimizer
    return replace(optimizer, kind=next(filter(None, map(kind_named, reversed(scope.split("/")))), None))


def _state(claims: Sequence[Claim]) -> State | Doubt:
    optimizer, keys = claims[0].optimizer, [claim.key for claim in claims]
    slots = {claim.slot: claim.key for claim in claims}
    if len(slots) < len(claims) or any(claim.optimizer != optimizer for claim in claims):
        return Doubt("more than one optimizer has slots for it", keys)
    ours = None if PARAMETERS in slots else optimizer.renamed(slots)
    return Doubt("nothing says which optimizer they belong to", keys) if ours is None else State(optimizer, ours)
