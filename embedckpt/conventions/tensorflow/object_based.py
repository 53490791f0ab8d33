"""Finding the tables of an object-based (TF2) checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from embedckpt.conventions.discovery import Discovery, Hints, qualified, whole_table
from embedckpt.conventions.tensorflow.keras_objects import discover_variables
from embedckpt.conventions.tensorflow.mid_level import find_embeddings
from embedckpt.conventions.tensorflow.object_graph import OBJECT_GRAPH_KEY, ObjectGraph
from embedckpt.conventions.tensorflow.sparsecore import discover_stacks
from embedckpt.formats.base import Reader, Tensor, read_whole
from embedckpt.layout.optimizers import PARAMETERS

OBJECT_BASED = "tf2"
MID_LEVEL = "tf2-mid-level"
SPARSECORE = "tf2-sparsecore"


def discover(reader: Reader, tensors: Mapping[str, Tensor], hints: Hints) -> Discovery:
    graph = ObjectGraph(read_whole(reader, tensors[OBJECT_GRAPH_KEY]))
    embeddings = find_embeddings(graph, tensors)
    candidates, placement = discover_stacks(reader, tensors, [each for each in embeddings if each.layouts_key])
    taken = {key for candidate in candidates for key in candidate.binding.keys.values()}
    plain = [
        (embedding.path, name, keys)
        for embedding in embeddings
        for name, keys in embedding.variables.items()
        if keys[PARAMETERS] not in taken
    ]
    names = qualified([("", candidate.name) for candidate in candidates] + [(path, name) for path, name, _ in plain])
    for name, (_, _, keys) in zip(names[len(candidates) :], plain, strict=True):
        slots = {slot: key for slot, key in keys.items() if slot != PARAMETERS}
        candidates.append(whole_table(name, tensors[keys[PARAMETERS]], slots, "declared", "a TPUEmbedding holds it"))
        taken.update(keys.values())
    variables, warnings = discover_variables(graph, tensors, taken, hints)
    if embeddings:
        # Beside a TPUEmbedding, a Keras layer is part of the dense model and must stay where that looks for it.
        variables = [replace(variable, evidence="possible") for variable in variables]
    candidates += variables
    layouts = [embedding.layouts_key for embedding in embeddings if embedding.layouts_key]
    convention = SPARSECORE if placement else MID_LEVEL if embeddings else OBJECT_BASED
    return Discovery(convention, tuple(candidates), placement, (OBJECT_GRAPH_KEY, *layouts), warnings=warnings)
