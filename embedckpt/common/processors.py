"""How many threads can really run at once."""

from __future__ import annotations

import os


def processors() -> int:
    """The processors that this process may use, which in a container or under `taskset` is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
