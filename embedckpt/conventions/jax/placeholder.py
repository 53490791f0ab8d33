"""The `optimizer` item of a checkpoint that never had one. JAX's `restore_checkpoint` insists on it."""

from __future__ import annotations

import json
from dataclasses import replace

import numpy as np

from embedckpt.formats.base import Contents
from embedckpt.formats.orbax import tree
from embedckpt.formats.orbax.records import TreeNotes

ITEM = "optimizer"

#: All the state of an NNX optimizer that has no dense weights to train.
STEP = tree.leaf(ITEM, ("step", "value"), "uint32", ())
_NOTES = TreeNotes(custom_metadata=json.dumps({"embedckpt": "placeholder"}))


def keys_in(contents: Contents) -> tuple[str, ...]:
    """The placeholder's key, if this checkpoint has it. It came from no model, so it goes to no other framework."""
    is_there = tree.attributes_of(contents).trees.get(ITEM) == _NOTES
    return (STEP.key,) if is_there and any(tensor.key == STEP.key for tensor in contents.tensors) else ()


def added_to(contents: Contents) -> tuple[Contents, dict[str, bytes]]:
    """The contents with the placeholder, and its bytes."""
    attributes = tree.attributes_of(contents)
    contents = tree.with_attributes(contents, replace(attributes, trees={**attributes.trees, ITEM: _NOTES}))
    step = np.uint32((contents.step or 0) % 2**32)
    return replace(contents, tensors=(*contents.tensors, STEP)), {STEP.key: step.tobytes()}
