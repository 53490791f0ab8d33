"""Tensors whose slices TensorFlow saves under a key each.

When a `tf.compat.v1` optimizer is applied inside a variable scope, as Estimators do, the slot of partition i of the
variable T is saved as `T/` followed by the last so-many characters of `<scope>/T/part_<i>/<slot>`. That gives keys
such as `T/t_0/Adagrad` and `T/t_1/Adagrad`, each with the full shape and one slice. We present them as one tensor,
under the key of its first slice, and take it apart again when writing.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from embedckpt.formats.bundle.stored import Block, Stored

#: In `Tensor.details` of such a tensor: the key of T.
PARTITION_OF = "partition_of"


def _key_of_slice(first: str, variable: str, number: int) -> str:
    """
    >>> [_key_of_slice("w/t_0/Adagrad", "w", number) for number in (0, 1, 10)]
    ['w/t_0/Adagrad', 'w/t_1/Adagrad', 'w/_10/Adagrad']
    """
    rest = first.removeprefix(f"{variable}/")
    head, _, slot = rest.rpartition("0/")
    whole = f"{head[: -len('part_')]}part_{number}/{slot}"
    return f"{variable}/{whole[-len(rest) :]}"


def gather(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors of an index, with the scattered ones put together."""
    gathered = dict(tensors)
    for key, first in tensors.items():
        has_first_slice = first.gaps and first.blocks and not any(start for start, _ in first.blocks[0].box)
        if not has_first_slice or "0/" not in key or key not in gathered or first.tensor.encoded_size is not None:
            continue
        for variable in (key[: slash.start()] for slash in re.finditer("/", key)):
            slices = tensors[variable].tensor.slices if variable in tensors and not tensors[variable].gaps else ()
            keys = {_key_of_slice(key, variable, number) for number in range(len(slices))}
            pieces = [gathered[each] for each in keys if each in gathered]
            blocks = sorted(block for piece in pieces for block in piece.blocks)
            is_alike = {(p.tensor.dtype, p.tensor.shape) for p in pieces} == {(first.tensor.dtype, first.tensor.shape)}
            if key in keys and is_alike and tuple(block.box for block in blocks) == slices:
                for other in keys - {key}:
                    gathered.pop(other, None)
                gathered[key] = Stored(replace(first.tensor, slices=slices, details={PARTITION_OF: variable}), blocks)
                break
    return gathered


def scatter(stored: Stored) -> Iterator[tuple[str, list[Block]]]:
    """The keys under which a tensor's blocks are saved."""
    key, variable = stored.tensor.key, stored.tensor.details.get(PARTITION_OF)
    is_scattered = isinstance(variable, str) and key.startswith(f"{variable}/") and "0/" in key[len(variable) :]
    groups: defaultdict[str, list[Block]] = defaultdict(list)
    for number, block in enumerate(stored.blocks):
        groups[_key_of_slice(key, str(variable), number) if is_scattered else key].append(block)
    return iter(groups.items())
