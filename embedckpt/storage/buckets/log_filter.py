"""Keeping tensorstore's log lines off stderr. It has no setting for that.

While it looks for credentials it logs each place where it found none as an error, and the one it chose.
"""

from __future__ import annotations

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_STDERR = 2
_LOG_LINE = re.compile(rb"[IWE]\d{4} [\d:.]+ +\d+ \S+:\d+\] [^\n]*\n")

_lock = threading.Lock()
_users = 0
_diversion = ExitStack()


@contextmanager
def logs_dropped() -> Iterator[None]:
    """Hold back what any thread writes to stderr, and afterwards pass on all of it but the log lines."""
    global _users
    with _lock:
        if not _users and "TENSORSTORE_VERBOSE_LOGGING" not in os.environ:
            with suppress(OSError):  # no stderr, or nowhere to hold it
                _diversion.enter_context(_diverted())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                with suppress(OSError):
                    _diversion.close()


@contextmanager
def _diverted() -> Iterator[None]:
    with open(os.dup(_STDERR), "wb") as real, tempfile.TemporaryFile() as held:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real.fileno(), _STDERR)
            held.seek(0)
            real.write(_LOG_LINE.sub(b"", held.read()))
