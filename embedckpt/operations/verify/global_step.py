"""How far the model of a checkpoint has been trained, as far as the checkpoint says."""

from __future__ import annotations

import re

import numpy as np

from embedckpt.common.dtypes import numpy_dtype
from embedckpt.conventions.catalog import Source, read_metadata
from embedckpt.conventions.row_order import NAME_BASED
from embedckpt.conventions.tensorflow.object_graph import VALUE_SUFFIX

_GLOBAL_STEP = re.compile(r"(^|[/.])_?global_step(:0|[/.]value)?$")
# Keras 3 keeps an optimizer's variables by number, and the first counts its steps.
_COUNTER = re.compile(r"(^|[/.])(_?(step|iter|iterations?)|optimizer/vars/0)(:0|[/.]value)?$")


def global_step(source: Source) -> int | None:
    """A `global_step` tensor, or else the greatest of the other step counters and the step in the name."""
    if steps := _scalars(source, _GLOBAL_STEP):
        return max(steps)
    origin, named = source.catalog.origin, source.catalog.step
    counts_saves = origin is not None and origin.format == "tf" and origin.convention != NAME_BASED
    return max(_scalars(source, _COUNTER) + ([] if named is None or counts_saves else [named]), default=None)


def _scalars(source: Source, pattern: re.Pattern[str]) -> list[int]:
    found = []
    for tensor in source.catalog.others:
        if tensor.size == 1 and tensor.encoded_size is None and pattern.search(tensor.key.removesuffix(VALUE_SUFFIX)):
            value = np.frombuffer(read_metadata(source, tensor.key) or b"", numpy_dtype(tensor.dtype))[0]
            if value.dtype.kind in "iuf" and np.isfinite(value):
                found.append(int(value))
    return found
