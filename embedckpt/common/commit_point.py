"""The moment after which a job must finish rather than stop.

The command line turns SIGINT and SIGTERM into an exception until the job has reached its commit, and
ignores them from then on, so that an exit code of 130 or 143 always means "nothing was committed".
"""

from __future__ import annotations

import threading

_reached = threading.Event()


def reach() -> None:
    """Call just before the step that makes a job's result visible."""
    _reached.set()


def retreat() -> None:
    """Call when no commit has happened after all, or when a new job starts."""
    _reached.clear()


def is_reached() -> bool:
    return _reached.is_set()
