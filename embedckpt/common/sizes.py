"""Sizes in bytes, as people write and read them."""

from __future__ import annotations

import re

from embedckpt.common.errors import RequestError, quoted

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d[\d_]{0,30})(?:\.(\d{1,30}))?\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `512MiB`, `2GB` or `1000000`. A bare `K`, `M`, `G` or `T` is binary, as in `dd`."""
    if isinstance(size, int):
        return size
    match = _SIZE.fullmatch(size.strip())
    if not match:
        raise RequestError(f"{quoted(size)} is not a size", expected="a size such as 512MiB, 2GB or 1.5G")
    whole, fraction, prefix, binary, unit = match.groups("")
    base: int = 1000 if unit and not binary else 1024
    scale: int = base ** ("kmgt".index(prefix.lower()) + 1) if prefix else 1
    return int(whole.replace("_", "") + fraction) * scale // int("1" + "0" * len(fraction))


def format_size(size: int) -> str:
    """
    >>> format_size(812), format_size(2_150_400_000)
    ('812 B', '2.00 GiB')
    """
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.2f} {' KMGTP'[power]}iB" if power else f"{size} B"
