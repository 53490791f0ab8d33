"""Writing one file whose tensors all have their place before any value arrives."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from embedckpt.common.checksums import Crc
from embedckpt.common.dtypes import ENCODED, Array, dtype_name, numpy_dtype
from embedckpt.common.errors import RequestError, listed, quoted
from embedckpt.formats.base import MAX_RANK, Contents, Tensor, Writer
from embedckpt.formats.extent_writer import ExtentWriter, Writable
from embedckpt.formats.extents import Extent, Tiling, whole_box
from embedckpt.formats.single_file.description import KEY, check_header_size, describe, is_sane_shape
from embedckpt.formats.single_file.reading import stored_window
from embedckpt.storage.files import OutputFile
from embedckpt.storage.location import Location
from embedckpt.storage.publish import publish, sync_tree
from embedckpt.storage.staging import Staging

_MAX_PATH_BYTES = 65_000  # zip and HDF5 count a name's bytes in 16 bits


@dataclass(frozen=True, slots=True)
class Places:
    """Where in a file each tensor's bytes go."""

    offsets: Mapping[str, int]
    #: The CRC that the container keeps of each tensor's bytes, and what writes those once they are known.
    crc: Crc | None = None
    finish: Callable[[Mapping[str, int]], None] | None = None


def can_hold(tensor: Tensor) -> bool:
    """Whether the tensor's type and shape can be stored, natively or in disguise."""
    try:
        itemsize = numpy_dtype(tensor.dtype).itemsize
    except TypeError:
        return False
    is_sized = (tensor.dtype in ENCODED) == (tensor.encoded_size is not None)
    return itemsize > 0 and is_sized and is_sane_shape(tensor.shape, itemsize)


def stand_ins(
    output: Location, contents: Contents, names: Callable[[str], bool], *, has_opaque_type: bool
) -> list[Tensor]:
    """The tensors as they are stored by a container that `names` only some dtypes."""
    stored: dict[str, Tensor] = {}
    for tensor in contents.tensors:
        key = tensor.key
        if not can_hold(tensor):
            raise RequestError(
                f"tensor {quoted(key)} cannot be stored in this format",
                file=output,
                tensor=key,
                expected=f"a plain type and at most {MAX_RANK} axes",
                found=f"{tensor.dtype} with {len(tensor.shape)} axes",
                remedy="leave it out, or write the format that it came from",
            )
        if key == KEY or key in stored:
            raise bad_key(output, key, "the name is taken")
        if key.encode(errors="replace").decode() != key:
            raise bad_key(output, key, "the name is not valid Unicode")
        dtype = numpy_dtype(tensor.dtype)
        if tensor.encoded_size is None and names(dtype_name(dtype)):
            stored[key] = Tensor(key, dtype_name(dtype), tensor.shape)
        elif tensor.encoded_size is None and has_opaque_type:
            stored[key] = Tensor(key, f"V{dtype.itemsize}", tensor.shape)
        else:
            stored[key] = Tensor(key, "uint8", (tensor.nbytes,))
    return list(stored.values())


def check_paths(output: Location, tensors: Sequence[Tensor]) -> None:
    """Refuse keys that would not stay themselves as paths inside a container."""
    for tensor in tensors:
        if "\0" in tensor.key or {"", ".", ".."} & set(tensor.key.split("/")):
            raise bad_key(output, tensor.key, 'the name has a NUL, or a part that is empty, "." or ".."')
        if len(tensor.key.encode()) > _MAX_PATH_BYTES:
            raise bad_key(output, tensor.key, f"the name is over {_MAX_PATH_BYTES:,} bytes long")


def bad_key(output: Location, key: str, reason: str) -> RequestError:
    return RequestError(
        f"tensor {quoted(key[:200])} cannot be stored in this format: {reason}",
        file=output,
        tensor=key,
        remedy="leave it out, or choose another format",
    )


def check_output(output: Location, contents: Contents, overwrite: bool) -> None:
    _refuse_occupied(output, overwrite)


def _refuse_occupied(output: Location, overwrite: bool) -> None:
    if output.is_folder():
        raise RequestError("the output is a folder", file=output, remedy="name a file, in that folder or elsewhere")
    if output.exists() and not output.is_file():
        raise RequestError("the output is not a regular file", file=output, remedy="name a file")
    if output.exists() and not overwrite:
        raise RequestError("the output already exists", file=output, remedy="choose another, or pass --overwrite")


@contextmanager
def open_placed(
    output: Location, overwrite: bool, stored: Sequence[Tensor], lay_out: Callable[[OutputFile], Places]
) -> Iterator[Writer]:
    """A writer of a new, hidden file, in which `lay_out` writes all but the values."""
    _refuse_occupied(output, overwrite)
    with Staging(output) as staging:
        file = OutputFile(staging.folder / output.name)
        yield _PlacedWriter(file, output, overwrite, stored, lay_out(file))


@contextmanager
def open_described(
    output: Location,
    overwrite: bool,
    contents: Contents,
    stored: Sequence[Tensor],
    lay_out: Callable[[OutputFile, Sequence[Tensor]], Places],
    *,
    checksum: bool,
) -> Iterator[Writer]:
    """`open_placed`, for a container that keeps the description as one more tensor."""
    text = describe(contents, stored, checksum=checksum)
    if text:
        check_header_size(len(text), f"the description {KEY}", output)
        stored = [*stored, Tensor(KEY, "uint8", (len(text),))]
    with open_placed(output, overwrite, stored, lambda file: lay_out(file, stored)) as writer:
        if text:
            writer.write(KEY, 0, np.frombuffer(text, np.uint8))
        yield writer


class _PlacedWriter:
    def __init__(
        self, file: OutputFile, output: Location, overwrite: bool, stored: Sequence[Tensor], places: Places
    ) -> None:
        self._file = file
        self._output = output
        self._overwrite = overwrite
        self._finish = places.finish
        self._writer = ExtentWriter(places.crc)
        self._stored = {tensor.key: tensor for tensor in stored}
        self._extents: dict[str, Extent[Writable]] = {
            t.key: Extent(t.key, whole_box(t), file, places.offsets[t.key], t.nbytes) for t in stored
        }
        self._tilings = {tensor.key: Tiling(tensor, [self._extents[tensor.key]]) for tensor in stored}
        self._lock = threading.Lock()
        self._unwritten = {tensor.key: tensor.nbytes for tensor in stored}

    def write(self, key: str, start: int, values: Array) -> None:
        if values.size:
            self._writer.write(self._tilings[key], *stored_window(self._stored[key], start, values))
            with self._lock:
                self._unwritten[key] -= values.nbytes

    def publish(self) -> None:
        if unfinished := [key for key, size in self._unwritten.items() if size]:
            raise ValueError(f"not written exactly once: {listed(unfinished)}")
        if self._finish:
            self._finish({key: self._writer.checksum(extent) for key, extent in self._extents.items()})
        sync_tree(self._file.location)
        publish(self._file.location, self._output, overwrite=self._overwrite)
