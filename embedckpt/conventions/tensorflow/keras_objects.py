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

_ALL, _TRAINED = "_variables", "_trainable_variables"
#: Attributes that only one kind of optimizer has, whatever name it was given.
_TELLTALES = {"momentums": "sgd", "_average_gradients": "rmsprop"}


def discover_variables(
    graph: ObjectGraph, tensors: Mapping[str, Tensor], taken: Container[str], hints: Hints
) -> tuple[list[Candidate], tuple[str, ...]]:
    """A candidate for each matrix that is neither `taken` nor a slot, and warnings."""
    saved = {key: graph.full_name(node) for node in range(len(graph)) if (key := graph.key(node)) and key in tensors}
    names = {
        key: saved.get(key, "")
        for key in (*saved, *tensors)
        if key not in taken and could_be_table(tensors[key]) and key != VALUE_SUFFIX
    }
    linked: defaultdict[str, list[Claim]] = defaultdict(list)
    for variable, claim in _legacy_slots(graph, names):
        linked[variable].append(claim)
    unlinked: list[tuple[KerasOptimizer, list[Named]]] = []
    for children in map(graph.children, range(len(graph))):
        if _ALL in children and children.keys() & {"_iterations", "iterations"}:
            optimizer = KerasOptimizer(next((kind for name, kind in _TELLTALES.items() if name in children), None))
            slots = {key: names[key] for key in _listed(graph, children[_ALL]).values() if key in names}
            for variable, key in _trained_with(graph, children):
                if variable in names and key in slots and (parts := _split(slots[key], saved[variable])):
                    scope, names[variable], slot = parts
                    linked[variable].append(Claim(in_scope(optimizer, scope), slot, key))
                    del slots[key]
            unlinked.append((optimizer, [(tensors[key], name) for key, name in slots.items()]))
    state = {tensor.key for _, own in unlinked for tensor, _ in own}
    state |= {claim.key for claims in linked.values() for claim in claims}
    weights = [(tensors[key], name) for key, name in names.items() if key not in state]
    states = states_by_name(weights, unlinked, linked)
    candidates = candidates_of([_variable(*weight) for weight in weights], states)
    return candidates, leftover_warnings(candidates, states, hints)


def _variable(tensor: Tensor, own_name: str) -> Variable:
    variable = named_variable(tensor, own_name, tensor.key.removesuffix(VALUE_SUFFIX))
    # A sharded variable has no name of its own.
    if variable.evidence == "possible" and split_key(tensor.key)[1] in ("embeddings", "_embeddings"):
        return replace(variable, evidence="likely", reason="it is called `embeddings`, as in a Keras layer")
    return variable


def _listed(graph: ObjectGraph, node: int) -> dict[str, str]:
    return {position: key for position, child in graph.children(node).items() if (key := graph.key(child))}


def _trained_with(graph: ObjectGraph, optimizer: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """(variable, slot): a Keras 3 optimizer lists the variables that it trains, and each slot in the same order."""
    trained = _listed(graph, optimizer[_TRAINED]) if _TRAINED in optimizer else {}
    for name, node in optimizer.items():
        if name not in (_ALL, _TRAINED):
            yield from ((trained[at], key) for at, key in _listed(graph, node).items() if at in trained)


def _split(slot_name: str, own_name: str) -> tuple[str, str, str] | None:
    """(the optimizer's scope, the variable's whole name, the slot), from a Keras 3 slot's name and its variable's.

    A variable that was made while its model was traced lacks its layer's name, which the slot has.

    >>> _split("ftrl/ranker_user_embeddings_linear", "ranker/embeddings")
    ('ftrl', 'ranker/user/embeddings', 'linear')
    """
    scope, _, flat = slot_name.rpartition("/")
    owner, _, leaf = own_name.rpartition("/")
    head, found, slot = flat.rpartition(f"{leaf}_")
    if not (leaf and found and slot):
        return None
    known = f"{owner.replace('/', '_')}_" if owner else ""
    layer = head.removeprefix(known).removesuffix("_") if head.startswith(known) else ""
    return scope, "/".join(filter(None, (owner, layer, leaf))), slot.removeprefix("0_")


def _legacy_slots(graph: ObjectGraph, matrices: Container[str]) -> Iterator[tuple[str, Claim]]:
    """The slots of older optimizers, which the graph itself links to their variables."""
    links, slots = list(graph.slot_variables()), defaultdict(set)
    for node, _, slot, _ in links:
        slots[node].add(slot)
    for node, variable, slot, key in links:
        if variable and key and variable in matrices and key in matrices:
            yield variable, Claim(_legacy_optimizer(graph, node, slots[node]), slot, key)


def _legacy_optimizer(graph: ObjectGraph, node: int, slots: set[str]) -> KerasOptimizer:
    children = graph.children(node)
    if "iter" not in children:
        kind = V1_MOMENTUM if slots == {"momentum"} else "adam" if "beta1_power" in children else None
        return KerasOptimizer(kind, is_keras=False)
    if slots == {"momentum"} and "momentum" in children:
        return KerasOptimizer("sgd")
    return in_scope(KerasOptimizer(), graph.full_name(children["iter"]))
