"""Telling worker threads of an interrupt, which Python raises only in the main thread. For steps that take long."""

from __future__ import annotations

import threading

from embedckpt.common.errors import StorageError

_thread = threading.local()


def watch(interrupted: threading.Event) -> None:
    """This thread's work is no longer wanted once `interrupted` is set."""
    _thread.interrupted = interrupted


def is_interrupted() -> bool:
    return hasattr(_thread, "interrupted") and _thread.interrupted.is_set()


def stopped() -> StorageError:
    """The failure of a task whose job no longer wants it."""
    return StorageError("the job was stopped")
