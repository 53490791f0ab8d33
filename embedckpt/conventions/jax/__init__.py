"""JAX's conventions in Orbax checkpoints: SparseCore stacks with their spec, and tables in id order."""

from embedckpt.conventions.jax.finding import discover

__all__ = ["discover"]
