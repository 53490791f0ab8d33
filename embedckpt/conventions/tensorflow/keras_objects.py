"""The ordinary variables of an object graph, with the slots that Keras and TF1 optimizers keep for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

from embedckpt.conventions.discovery import Candidate, Hints, could_be_table
from embedckpt.conventions.keras.named_slots import Claim, Named, in_scope, states_by_name
from embedckpt.conventions.keras.optimizers import V1_MOMENTUM, KerasOptimizer
from embedckpt.conventions.keras.variables import Variable, candidates_of, leftover_warnings, named_variable
from embedckpt.conventions.tensorflow.object_graph import VALUE_SUFFIX, ObjectGraph, split_key
from embedckpt.formats.base import Tensor

#: Attributes that only one kind of optimizer has, whatever name it was given.
_TELLTALES = {"momentums": "sgd", "_average_gradients": "rmsprop"}


def discover_variables(
    graph: ObjectGraph, tensors: Mapping[str, Tensor], taken: Container[str], hints: Hints
) -> tuple[list[Candidate], tuple[str, ...]]:
    """A candidate for each matrix that is neither `taken` nor a slot, and warnings."""
    names = {key: graph.full_name(node) for node in range(len(graph)) if (key := graph.key(node))}
    matrices = {
        key: (tensor, names.get(key, ""))
        for key, tensor in tensors.items()
        if key not in taken and could_be_table(tensor) and key != VALUE_SUFFIX
    }
    optimizers = list(_listing_optimizers(graph, matrices))
    linked = _linked_slots(graph, matrices)
    slots = {tensor.key for _, own in optimizers for tensor, _ in own}
    slots |= {claim.key for claims in linked.values() for claim in claims}
    order = {key: number for number, key in enumerate(names)}
    weights = [matrices[key] for key in sorted(matrices.keys() - slots, key=lambda key: (order.get(key, -1), key))]
    states = states_by_name(weights, optimizers, linked)
    candidates = candidates_of([_variable(*weight) for weight in weights], states)
    return candidates, leftover_warnings(candidates, states, hints)


def _variable(tensor: Tensor, own_name: str) -> Variable:
    variable = named_variable(tensor, own_name, tensor.key.removesuffix(VALUE_SUFFIX))
    # A sharded variable has no name of its own.
    if variable.evidence == "possible" and split_key(tensor.key)[1] in ("embeddings", "_embeddings"):
        return replace(variable, evidence="likely", reason="it is called `embeddings`, as in a Keras layer")
    return variable


def _listing_optimizers(
    graph: ObjectGraph, matrices: Mapping[str, Named]
) -> Iterator[tuple[KerasOptimizer, list[Named]]]:
    """The newer optimizers, which list their slots in `_variables`."""
    for node in range(len(graph)):
        children = graph.children(node)
        if "_variables" in children and children.keys() & {"_iterations", "iterations"}:
            keys = map(graph.key, graph.children(children["_variables"]).values())
            kind = next((kind for name, kind in _TELLTALES.items() if name in children), None)
            yield KerasOptimizer(kind), [matrices[key] for key in keys if key and key in matrices]


def _linked_slots(graph: ObjectGraph, matrices: Mapping[str, Named]) -> dict[str, list[Claim]]:
    """The slots of legacy optimizers, which the graph links to their variables."""
    links, claims = list(graph.slot_variables()), defaultdict(list)
    slots = defaultdict(set)
    for node, _, slot, _ in links:
        slots[node].add(slot)
    for node, variable, slot, key in links:
        if variable and key and variable in matrices and key in matrices:
            claims[variable].append(Claim(_legacy_optimizer(graph, node, slots[node]), slot, key))
    return claims


def _legacy_optimizer(graph: ObjectGraph, node: int, slots: set[str]) -> KerasOptimizer:
    children = graph.children(node)
    if "iter" not in children:
        kind = V1_MOMENTUM if slots == {"momentum"} else "adam" if "beta1_power" in children else None
        return KerasOptimizer(kind, is_keras=False)
    if slots == {"momentum"} and "momentum" in children:
        return KerasOptimizer("sgd")
    return in_scope(KerasOptimizer(), graph.full_name(children["iter"]))
