"""What every format offers: a reader and a writer of named tensors, by window."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from embedckpt.common.dtypes import Array, as_bytes, numpy_dtype
from embedckpt.common.errors import RequestError, quoted
from embedckpt.common.records import shorthand
from embedckpt.common.sizes import MIB, format_size
from embedckpt.formats.boxes import Box as Box
from embedckpt.formats.boxes import Slices, slices_from_json, slices_to_json
from embedckpt.storage.location import Location

#: The most bytes of an index, a header or any other metadata that is read whole.
MAX_HEADER_SIZE = 64 * MIB
MAX_RANK = 32
MAX_NESTING = 64


@dataclass(frozen=True, slots=True)
class Tensor:
    key: str
    #: A name that `common.dtypes.numpy_dtype` knows.
    dtype: str
    shape: tuple[int, ...]
    #: The blocks it is saved in, sorted, where the format shows them to its users. Empty if it is whole.
    slices: Slices = field(default=(), metadata=shorthand(slices_to_json, slices_from_json))
    #: For a dtype in `common.dtypes.ENCODED`, the bytes of its encoding; it is read and written as those.
    encoded_size: int | None = None
    #: Plain JSON values that only its own format understands. Other formats' writers ignore them.
    details: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """How many elements `Reader.read` can give."""
        return math.prod(self.shape) if self.encoded_size is None else self.encoded_size

    @property
    def nbytes(self) -> int:
        return self.size * numpy_dtype(self.dtype).itemsize


@dataclass(frozen=True, slots=True)
class Contents:
    """All of a checkpoint but its values. A writer given a reader's `Contents` writes its equal."""

    format: str
    tensors: tuple[Tensor, ...]
    step: int | None = None
    #: Plain JSON values that only this format, and conventions built on it, understand.
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: A text of ours that every format keeps beside the tensors, where its other readers do not mind it.
    annotation: str | None = None


class Reader(Protocol):
    """An open checkpoint. Opening reads only metadata. `read` may be called from many threads."""

    #: The checkpoint itself: a file, a prefix or a step's folder.
    location: Location
    contents: Contents
    #: Equal for two readers only if they read the same checkpoint, or a copy of it.
    fingerprint: str
    #: Whether checksums cover every value.
    checksummed: bool
    #: What the user should know, such as unfinished steps that were passed over.
    warnings: tuple[str, ...]
    #: The most scratch space, in bytes, that reading every tensor in turn needs.
    scratch_needed: int

    def files(self) -> list[Location]:
        """The files and folders that make up the checkpoint; no output may overlap them."""

    def read(self, key: str, start: int, out: Array) -> None:
        """Fill the contiguous `out` with a tensor's elements from `start` on, in row-major order.

        The values are not to be trusted until `check` has returned. Beyond `out`, a call uses a few MiB.
        """

    def check(self) -> None:
        """Verify every checksum that covers what was read since the last call, reading more if need be."""

    def close(self) -> None: ...


class Writer(Protocol):
    """An output being built out of sight. Leaving its context without `publish` leaves nothing behind."""

    def write(self, key: str, start: int, values: Array) -> None:
        """Write the contiguous `values` as a tensor's elements from `start` on, in row-major order.

        Calls come from many threads and in any order, and write each element exactly once.
        """

    def publish(self) -> None:
        """Make the output durable, then make it appear in one step."""


def check_is_metadata(tensor: Tensor, location: Location) -> None:
    """Refuse to read whole a tensor that is too large for that."""
    if tensor.nbytes > MAX_HEADER_SIZE:
        raise RequestError(
            f"tensor {quoted(tensor.key)} is too large to be metadata",
            file=location,
            tensor=tensor.key,
            expected=f"at most {format_size(MAX_HEADER_SIZE)}",
            found=format_size(tensor.nbytes),
        )


def read_whole(reader: Reader, tensor: Tensor) -> bytes:
    """The verified bytes of a tensor that holds metadata."""
    check_is_metadata(tensor, reader.location)
    values = np.empty(tensor.size, numpy_dtype(tensor.dtype))
    reader.read(tensor.key, 0, values)
    reader.check()
    return as_bytes(values).tobytes()
