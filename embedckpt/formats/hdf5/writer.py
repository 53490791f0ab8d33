"""Writing HDF5: h5py lays out contiguous datasets and closes the file, and the values go in by offset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, BinaryIO

import h5py

from embedckpt.common.dtypes import numpy_dtype
from embedckpt.common.errors import quoted
from embedckpt.formats.base import MAX_NESTING, Contents, Tensor, Writer
from embedckpt.formats.single_file.description import KEY
from embedckpt.formats.single_file.writing import Places, bad_key, check_paths, open_described, stand_ins
from embedckpt.storage.files import OutputFile
from embedckpt.storage.location import Location

# The oldest version of the format that has checksums on its metadata.
_FORMAT_VERSIONS = ("v108", "v108")


def open_writer(output: Location, contents: Contents, overwrite: bool) -> AbstractContextManager[Writer]:
    stored = stand_ins(output, contents, _is_native, has_opaque_type=True)
    check_paths(output, stored)
    keys = {KEY, *(tensor.key for tensor in stored)}
    for tensor in stored:
        parts = tensor.key.split("/")
        if len(parts) > MAX_NESTING:
            raise bad_key(output, tensor.key, f"the name has more than {MAX_NESTING} parts")
        for count in range(1, len(parts)):
            if (group := "/".join(parts[:count])) in keys:
                raise bad_key(output, tensor.key, f"{quoted(group)} would be both a dataset and a group")
    bfloat16 = {tensor.key for tensor in contents.tensors if tensor.dtype == "bfloat16"}
    return open_described(output, overwrite, contents, stored, partial(_lay_out, bfloat16), checksum=True)


def _is_native(name: str) -> bool:
    dtype = numpy_dtype(name)
    return dtype.type.__module__ == "numpy" and dtype.kind in "biufcSV"


def _lay_out(bfloat16: set[str], file: OutputFile, stored: Sequence[Tensor]) -> Places:
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    offsets = {}
    with _patiently(file) as stream, h5py.File(stream, "w", libver=_FORMAT_VERSIONS) as root:
        for tensor in stored:
            # Not `create_dataset`, which ignores these settings for a scalar.
            folder, _, name = tensor.key.rpartition("/")
            kind = h5py.h5t.py_create(numpy_dtype(tensor.dtype), logical=True)
            group = root.require_group(folder or "/")
            dataset = h5py.Dataset(
                h5py.h5d.create(group.id, None, kind, h5py.h5s.create_simple(tensor.shape), settings)
            )
            group[name] = dataset
            if tensor.key in bfloat16:
                dataset.attrs["dtype"] = "bfloat16"  # as Keras marks it
            offsets[tensor.key] = dataset.id.get_offset() if tensor.size else 0
    return Places(offsets)


class _PatientStream:
    """A file object that keeps its first failure to itself: HDF5 cannot close a file whose writes fail."""

    def __init__(self, stream: BinaryIO) -> None:
        self.failure: OSError | None = None
        self._stream = stream

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        if not self.failure:
            try:
                return getattr(self._stream, name)(*arguments)
            except OSError as error:
                self.failure = error.with_traceback(None)
        return 0


@contextmanager
def _patiently(file: OutputFile) -> Iterator[_PatientStream]:
    with file.stream() as real:
        stream = _PatientStream(real)
        try:
            yield stream
        finally:
            if stream.failure:
                stream.failure.filename = str(file)
                raise stream.failure
