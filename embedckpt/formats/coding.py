"""Varints and masked CRCs, as LevelDB tables and TensorFlow's tensor framing store them."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

#: Nine groups of seven bits hold any size or offset that a file can have.
MAX_VARINT_SIZE = 9

_MASK_DELTA = 0xA282EAD8


def mask(crc: int) -> int:
    """
    >>> hex(mask(0xE3069283))
    '0xc78ab0e5'
    """
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF


def unmask(stored: int) -> int:
    rotated = (stored - _MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF


def varint(value: int) -> bytes:
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    groups.append(value)
    return bytes(groups)


def take_varint(data: bytes, at: int) -> tuple[int, int]:
    """The varint at `at` and the position after it, or ValueError."""
    value = 0
    for count, byte in enumerate(data[at : at + MAX_VARINT_SIZE]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number has no end")


def take_varints(data: NDArray[np.uint8], most: int) -> tuple[NDArray[np.int64], int]:
    """From one to `most` varints at the start of `data` and the position after them, or ValueError."""
    stops = np.flatnonzero(data < 0x80)[:most] + 1
    widths = np.diff(stops, prepend=0)
    if not stops.size or widths.max() > MAX_VARINT_SIZE:
        raise ValueError("a number has no end")
    values = np.zeros(stops.size, np.int64)
    for group in range(widths.max()):
        wide = widths > group
        values[wide] |= (data[(stops - widths)[wide] + group] & 0x7F).astype(np.int64) << 7 * group
    return values, int(stops[-1])
