"""A model's matrices and their optimizer state, as candidates for tables."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from embedckpt.common.errors import listed, quoted
from embedckpt.conventions.discovery import AmbiguousSlotsError, Candidate, Evidence, Hints, qualified, whole_table
from embedckpt.conventions.keras.optimizers import KerasOptimizer
from embedckpt.formats.base import Tensor
from embedckpt.layout.optimizers import CUSTOM, OPTIMIZERS, PARAMETERS
from embedckpt.layout.table import MAX_NAME_LENGTH

IN_EMBEDDING = "a Keras Embedding layer holds it"


@dataclass(frozen=True, slots=True)
class Variable:
    """A matrix of the model."""

    tensor: Tensor
    #: What to call it as a table, and the path that sets it apart from others of that name.
    name: str
    scope: str = ""
    evidence: Evidence = "possible"
    reason: str = ""


@dataclass(frozen=True, slots=True)
class State:
    """The optimizer's tensors for one variable."""

    optimizer: KerasOptimizer = field(default_factory=KerasOptimizer)
    #: Keys by our slot names.
    slots: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Doubt:
    """Why a variable's slots cannot be told."""

    why: str
    #: The keys that they may be among.
    options: Sequence[str]
    optimizer: KerasOptimizer = field(default_factory=KerasOptimizer)
    #: The slots that it has if it was trained, where that much is known.
    slots: Sequence[str] = ()


def named_variable(tensor: Tensor, own_name: str, fallback: str) -> Variable:
    """The variable that calls itself `own_name`. An Embedding layer's is `<scope>/<layer>/embeddings`."""
    layer, _, last = own_name.rpartition("/")
    scope, _, name = layer.rpartition("/")
    if name and last == "embeddings":
        return Variable(tensor, name, scope, "declared", IN_EMBEDDING)
    return Variable(tensor, fallback)


def candidates_of(variables: Sequence[Variable], states: Mapping[str, State | Doubt]) -> list[Candidate]:
    """`states` is by the variables' keys."""
    names = qualified([(variable.scope, variable.name) for variable in variables])
    counts = Counter(names)
    return [
        _candidate(v, name if counts[name] == 1 and 0 < len(name) <= MAX_NAME_LENGTH else v.tensor.key, states)
        for name, v in zip(names, variables, strict=True)
    ]


def _candidate(variable: Variable, name: str, states: Mapping[str, State | Doubt]) -> Candidate:
    key = variable.tensor.key
    state = states.get(key, State())
    optimizer = state.optimizer.ours(state.slots)
    keys = state.slots if isinstance(state, State) else {}
    found = whole_table(name, variable.tensor, keys, variable.evidence, variable.reason, optimizer)
    table = replace(
        found.binding.table,
        hyperparameters=state.optimizer.hyperparameters(optimizer),
        custom_slots=tuple(state.slots) if optimizer == CUSTOM else (),
    )
    found = replace(found, binding=replace(found.binding, table=table))
    if isinstance(state, State):
        return replace(found, optimizer_known=state.optimizer.is_keras)
    slots = OPTIMIZERS[optimizer].slots or state.slots or ["<slot>"]
    keys_wanted = ", ".join([f"{PARAMETERS} = {quoted(key)}", *(f"{slot} = ..." for slot in slots)])
    problem = AmbiguousSlotsError(
        f"the slots of table {quoted(name)} cannot be told: {state.why}",
        tensor=key,
        found=f"its shape in {listed(state.options)}",
        remedy=f"give its optimizer and `keys = {{ {keys_wanted} }}` in a layout, or pass --weights-only",
    )
    return replace(found, optimizer_known=bool(state.slots), problem=problem)


def leftover_warnings(
    candidates: Sequence[Candidate], states: Mapping[str, State | Doubt], hints: Hints
) -> tuple[str, ...]:
    """Where `keys` settle a doubt, say which of the possible slots they give to no table."""
    given = {key for table in hints.named_tables for key in table.keys.values()}
    settled = {table.name for table in hints.named_tables if table.keys}
    left = {
        key: None
        for candidate in candidates
        if isinstance(doubt := states.get(candidate.key), Doubt)
        if candidate.name in settled or candidate.key in given
        for key in doubt.options
        if key not in given
    }
    if not left:
        return ()
    return (f"{listed(left)}: optimizer state of a table's shape that `keys` give to no table; it is not a slot here",)
