"""Orbax checkpoints, without Orbax or JAX. Conventions build on the `tree` module."""

from embedckpt.formats.orbax.folders import recognises
from embedckpt.formats.orbax.reader import open_reader

__all__ = ["open_reader", "recognises"]
