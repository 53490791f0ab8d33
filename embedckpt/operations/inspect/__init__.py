"""`inspect`, and its statistics."""

from embedckpt.operations.inspect.job import InspectReport, inspect

__all__ = ["InspectReport", "inspect"]
