"""Element types, by the names that every layer and every stored record uses."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

#: Types whose elements vary in size. Such a tensor moves as the flat bytes of its encoding:
#: TensorFlow's on-disk framing for `string` and `variant`, the contents for a whole `file`.
ENCODED = frozenset({"string", "variant", "file"})

#: The types that a table or a slot can have.
TABLE_DTYPES = ("float32", "bfloat16", "float16", "float64")

_STORED_AS = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint16": "int16",
    "quint16": "uint16",
    "qint32": "int32",
} | dict.fromkeys(ENCODED, "uint8")


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The little-endian NumPy type in which values of the named type travel.

    Raises TypeError for a name that is unknown or would hold Python objects.
    """
    name = _STORED_AS.get(name, name)
    try:
        dtype = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and the narrow types; slow to import)

        try:
            dtype = np.dtype(name)
        except (ValueError, SyntaxError) as error:
            raise TypeError(f"data type {name!r} not understood") from error
    if dtype.hasobject or dtype.shape or dtype.names:
        raise TypeError(f"data type {name!r} is not a plain one")
    return dtype


def dtype_name(dtype: np.dtype[Any]) -> str:
    """The name of a NumPy type, whatever its byte order: `float32`, `bfloat16`, `S5`, `U3`."""
    is_sized = dtype.kind in "SU" or dtype.type is np.void
    return dtype.str[1:] if is_sized else dtype.name


def as_bytes(values: Array) -> NDArray[np.uint8]:
    """The bytes of a C-contiguous array, as a flat view."""
    if not values.flags.c_contiguous:
        raise ValueError("only a contiguous array has a view as bytes")
    return values.reshape(-1).view(np.uint8)
