"""`verify`: a module for each kind of source, and the checks that they share."""

from embedckpt.operations.verify.job import VerifyReport, verify

__all__ = ["VerifyReport", "verify"]
