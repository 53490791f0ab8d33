"""Per-thread working memory. Touching fresh pages costs more than copying into them, so it is reused."""

from __future__ import annotations

import math
import threading
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from embedckpt.common.dtypes import Array

_local = threading.local()


def borrow(role: str, shape: int | tuple[int, ...], dtype: DTypeLike = np.uint8) -> Array:
    """An uninitialised array that is this thread's own until it next borrows for the same `role`."""
    held: dict[str, Any] = _local.__dict__
    size = math.prod((shape,) if isinstance(shape, int) else shape) * np.dtype(dtype).itemsize
    if role not in held or held[role].size < size:
        held.pop(role, None)
        held[role] = np.empty(size, np.uint8)
    buffer: Array = held[role][:size].view(dtype).reshape(shape)
    return buffer


def release() -> None:
    """Give back all that this thread has borrowed."""
    _local.__dict__.clear()
