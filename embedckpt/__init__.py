"""Checkpoints of large embedding tables."""
