"""`diff`: pair what two sources hold, and compare it."""

from embedckpt.operations.diff.job import DiffReport, diff

__all__ = ["DiffReport", "diff"]
