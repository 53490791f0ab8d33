"""Naming conventions: which tensor of a checkpoint is which slot of which table."""
