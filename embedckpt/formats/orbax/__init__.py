"""Orbax checkpoints, without Orbax or JAX. Conventions build on the `tree` module."""

from embedckpt.formats.orbax.arrangement import can_hold
from embedckpt.formats.orbax.folders import recognises
from embedckpt.formats.orbax.reader import open_reader
from embedckpt.formats.orbax.writer import open_writer

__all__ = ["can_hold", "open_reader", "open_writer", "recognises"]
