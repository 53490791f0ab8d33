"""JAX's conventions in Orbax checkpoints."""

from __future__ import annotations

from collections.abc import Mapping

from embedckpt.conventions.discovery import Discovery, Hints
from embedckpt.formats.base import Reader, Tensor


def discover(reader: Reader, tensors: Mapping[str, Tensor], hints: Hints) -> Discovery:
    return Discovery("jax", ())
