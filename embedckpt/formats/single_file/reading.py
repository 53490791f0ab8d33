"""The part of a reader that turns tensors as stored into the tensors they stand for."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from embedckpt.common.dtypes import Array, as_bytes, numpy_dtype
from embedckpt.common.errors import DamagedDataError, RequestError, quoted
from embedckpt.formats.base import Contents, Tensor
from embedckpt.formats.single_file.description import KEY, Description, check_header_size, parse, reveal
from embedckpt.storage.files import InputFile
from embedckpt.storage.location import Location


def head(location: Location, size: int) -> bytes:
    """Up to `size` bytes from the start of a file; none if it is not one."""
    if not location.is_file():
        return b""
    file = InputFile(location)
    return file.read(0, min(size, file.size))


def open_input(location: Location) -> InputFile:
    if not location.is_file():
        raise RequestError("there is no such file", file=location)
    return InputFile(location)


def damage(file: object, message: str, **details: str | None) -> DamagedDataError:
    return DamagedDataError(message, file=file, remedy="copy the file again", **details)


def digest(*facts: object) -> str:
    """A fingerprint of plain JSON values."""
    return hashlib.sha256(json.dumps(facts).encode("ascii")).hexdigest()


def stored_window(stored: Tensor, start: int, window: Array) -> tuple[int, Array]:
    """A window of a tensor, as the same bytes of the tensor that stands in for it."""
    dtype = numpy_dtype(stored.dtype)
    first, values = start * window.itemsize // dtype.itemsize, as_bytes(window).view(dtype)
    if not 0 <= first <= stored.size - values.size:
        raise ValueError(f"a window must lie inside its tensor, {quoted(stored.key)}")
    return first, values


class StoredReader(ABC):
    """A `Reader`, once a subclass has called `_list` for its tensors and then `_describe`."""

    contents: Contents
    fingerprint: str
    checksummed = False
    scratch_needed = 0

    def __init__(self, location: Location) -> None:
        self.location = location
        self.warnings: tuple[str, ...] = ()
        self._files = [location]
        self._stored: dict[str, Tensor] = {}

    def _list(self, tensors: Iterable[Tensor], file: object) -> None:
        for tensor in tensors:
            if tensor.key in self._stored:
                raise damage(file, f"tensor {quoted(tensor.key)} is stored twice", tensor=tensor.key)
            self._stored[tensor.key] = tensor

    def _stored_description(self, *, checksum: bool) -> Description:
        """The description, where it is kept as a tensor of bytes."""
        if KEY not in self._stored:
            return Description()
        tensor = self._stored[KEY]
        if tensor.dtype != "uint8":
            raise damage(self.location, f"the description {KEY} is damaged", expected="uint8", found=tensor.dtype)
        check_header_size(tensor.size, f"the description {KEY}", self.location)
        text = np.empty(tensor.size, np.uint8)
        self.read(KEY, 0, text)
        del self._stored[KEY]
        return parse(text.tobytes(), self.location, checksum=checksum)

    def _describe(self, format: str, description: Description, attributes: Mapping[str, Any]) -> None:
        tensors = dict(self._stored)
        for key, true in description.tensors.items():
            if key not in tensors:
                continue
            if revealed := reveal(tensors[key], true):
                tensors[key] = revealed
            else:
                change = f"was written as {true.dtype} and has been replaced; it is read as {tensors[key].dtype}"
                self.warnings += (f"tensor {quoted(key)} {change}",)
        self.contents = Contents(format, tuple(tensors.values()), description.step, attributes, description.annotation)

    def files(self) -> list[Location]:
        return list(self._files)

    def places(self) -> dict[str, tuple[Location, int]]:
        """The file and the offset of tensors that are known to lie there as plain little-endian bytes."""
        return {}

    def read(self, key: str, start: int, out: Array) -> None:
        if out.size:
            self._read_stored(key, *stored_window(self._stored[key], start, out))

    @abstractmethod
    def _read_stored(self, key: str, start: int, out: Array) -> None: ...
