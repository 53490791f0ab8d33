"""JAX's conventions in Orbax checkpoints: SparseCore stacks with their spec, and tables in id order."""

from embedckpt.conventions.jax.finding import discover
from embedckpt.conventions.jax.tree_design import as_leaves, design

__all__ = ["as_leaves", "design", "discover"]
