"""Tables that are ordinary leaves: `<table>.parameters` with its slots beside it, and Flax's `embedding`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from embedckpt.conventions.discovery import Candidate, could_be_table, whole_table
from embedckpt.conventions.jax.variables import is_optimizer_state
from embedckpt.formats.base import Tensor
from embedckpt.formats.orbax.records import Leaf, Path, restored
from embedckpt.layout.optimizers import PARAMETERS, SLOT_NAMES

_FLAX_LEAF = "embedding"


def plain_tables(tensors: Iterable[Tensor], taken_names: Collection[str]) -> list[Candidate]:
    """A table whose name is taken is called by its key."""
    folders: defaultdict[tuple[str, Path], dict[str, Tensor]] = defaultdict(dict)
    flax = []
    for tensor in tensors:
        if leaf := restored(Leaf, tensor.details):
            folders[leaf.item, leaf.path[:-1]][str(leaf.path[-1])] = tensor
            flax += [(name, tensor)] if (name := _flax_module(leaf.path)) else []
    candidates, names = [], set(taken_names)

    def unused(name: str, tensor: Tensor) -> str:
        name = name if name and name not in names else tensor.key
        names.add(name)
        return name

    for (_, path), found in sorted(folders.items(), key=lambda folder: len(folder[0][1])):
        parameters = found.pop(PARAMETERS, None)
        if path and parameters and could_be_table(parameters):
            slots = {s: t.key for s, t in found.items() if s in SLOT_NAMES or t.shape == parameters.shape}
            name = unused(str(path[-1]), parameters)
            candidates.append(whole_table(name, parameters, slots, "declared", "its leaf is called parameters"))
    claimed = {key for candidate in candidates for key in candidate.binding.keys.values()}
    return candidates + [
        whole_table(unused(name, tensor), tensor, {}, "likely", "Flax's Embed calls its table embedding")
        for name, tensor in flax
        if could_be_table(tensor) and not is_optimizer_state(tensor) and tensor.key not in claimed
    ]


def _flax_module(path: Path) -> str | None:
    """The path of the module whose table this leaf would be. NNX boxes it in `value`; Linen puts it in `params`."""
    path = path[:-1] if path[-1] == "value" else path
    if path[-1:] != (_FLAX_LEAF,):
        return None
    return "/".join(str(key) for key in path[:-1] if key != "params") or _FLAX_LEAF
