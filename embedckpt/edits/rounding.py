"""Rounding to a narrower type: to nearest, ties to even, once."""

from __future__ import annotations

import numpy as np

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError


def can_lose(source: str, target: str) -> bool:
    """Whether some values of one table dtype do not exist in another."""
    return source != target and not (target == "float64" or (target == "float32" and source != "float64"))


def round_into(out: Array, values: Array) -> float:
    """Fill `out` with the rounded values, and return the largest error. NaN stays NaN, and infinity infinite."""
    with np.errstate(all="ignore"):
        wide = values if values.itemsize >= 4 else values.astype(np.float32)
        out[...] = _to_odd(wide) if wide.itemsize == 8 and out.itemsize == 2 else wide
        errors = out.astype(wide.dtype)
        errors -= wide
        largest = float(np.fmax.reduce(np.abs(errors, out=errors), axis=None, initial=0))
    if largest == np.inf:
        raise RequestError(
            f"a value is too large for {out.dtype.name}",
            found=f"{wide[np.isinf(errors)][0]:g}",
            remedy="use a wider dtype; bfloat16 has nearly the range of float32",
        )
    return largest


def _to_odd(values: Array) -> Array:
    """float64 as float32, with the last bit set wherever bits were lost, so that a second rounding is still right."""
    nearest = values.astype(np.float32)
    is_inexact, is_above = (nearest != values) & np.isfinite(values), np.abs(nearest) > np.abs(values)
    bits = nearest.view(np.uint32)
    bits -= is_above
    bits |= is_inexact
    return nearest
