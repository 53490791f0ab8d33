"""How updates change a lineage: the name that shards share if they belong to one state of a table.

A lineage is its checkpoint's, then `+` and the XOR of a random stamp for each update since. So it is the same
whether the updates lie in patches of their own, were merged, or were folded into the rows.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from functools import reduce
from operator import xor

_STAMPED = re.compile(r"(.*)\+([0-9a-f]{32})", re.DOTALL)


def new_stamp() -> str:
    return secrets.token_hex(16)


def combined(stamps: Iterable[str | None]) -> str:
    """The stamp of one patch that stands for several."""
    return f"{reduce(xor, (int(stamp, 16) for stamp in stamps if stamp), 0):032x}"


def advanced(lineage: str | None, stamps: Iterable[str | None]) -> str | None:
    """The lineage after some updates. One that could not be told still cannot.

    >>> a, b = new_stamp(), new_stamp()
    >>> advanced(advanced("origin", [a]), [b]) == advanced("origin", [combined([a, b])]) != "origin"
    True
    """
    stamps = list(stamps)
    if lineage is None or not stamps:
        return lineage
    origin, earlier = match.groups() if (match := _STAMPED.fullmatch(lineage)) else (lineage, None)
    return f"{origin}+{combined([earlier, *stamps])}"
