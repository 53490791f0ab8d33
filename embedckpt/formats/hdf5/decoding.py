"""Reading, through h5py, the datasets whose values do not lie in the file as plain bytes.

A band is the chunks that share their rows. Where a band is small, HDF5's chunk cache holds it while windows
move through it. Otherwise every window would decode the same chunks again, so the dataset is decoded once,
chunk by chunk, into a scratch file.
"""

from __future__ import annotations

import math
import threading
from functools import partial
from typing import Any

import h5py
import numpy as np

from embedckpt.common.dtypes import Array, as_bytes, numpy_dtype
from embedckpt.common.errors import quoted
from embedckpt.common.ranges import round_up
from embedckpt.common.sizes import MIB
from embedckpt.formats.base import Box
from embedckpt.formats.extents import Tiling, box_size, contiguous_boxes
from embedckpt.formats.hdf5.datasets import Dataset
from embedckpt.formats.single_file.unpacked import Unpacked, write_blocks
from embedckpt.storage.files import Readable
from embedckpt.storage.scratch import Scratch, ScratchFile

_MAX_BAND = 8 * MIB
_BLOCK_SIZE = 4 * MIB
_CHUNKS_PER_READ = 1024  # HDF5 spends several KiB on each chunk of a selection
_CACHE_SLOTS = 10_007
_KEPT_OPEN = 4


def needs_scratch(dataset: Dataset) -> bool:
    if dataset.chunk is None or dataset.encoded is not None:
        return False
    is_whole_rows = all(n >= length for n, length in zip(dataset.chunk[1:], dataset.tensor.shape[1:], strict=True))
    return _band_size(dataset, dataset.chunk) > _MAX_BAND and (dataset.is_filtered or not is_whole_rows)


def _band_size(dataset: Dataset, chunk: tuple[int, ...]) -> int:
    across = map(round_up, dataset.tensor.shape[1:], chunk[1:])
    return chunk[0] * math.prod(across) * numpy_dtype(dataset.tensor.dtype).itemsize


def _block_shape(dataset: Dataset, chunk: tuple[int, ...]) -> list[int]:
    """Whole chunks that make a few MiB; or a part of one, where no filter makes HDF5 read all of it."""
    block = list(map(min, chunk, dataset.tensor.shape))
    most = max(_BLOCK_SIZE // numpy_dtype(dataset.tensor.dtype).itemsize, 1)
    if not dataset.is_filtered:
        for axis in range(len(block)):
            block[axis] = min(block[axis], max(most // math.prod(block[axis + 1 :]), 1))
    for axis in reversed(range(len(block))):
        if block[axis] == chunk[axis]:
            block[axis] = min(block[axis] * max(most // math.prod(block), 1), dataset.tensor.shape[axis])
    return block


class Decoder:
    def __init__(self, scratch: Scratch, label: str) -> None:
        self._unpacked = Unpacked(scratch, label)
        self._lock = threading.Lock()
        self._open: dict[str, Any] = {}  # the least recently used first

    def read(self, dataset: Dataset, start: int, out: Array) -> None:
        if dataset.chunk and needs_scratch(dataset):
            self._unpacked.read(dataset.tensor, partial(self._unpack, dataset, dataset.chunk), start, out)
        else:
            self._read_window(dataset, start, out)

    def _read_window(self, dataset: Dataset, start: int, out: Array) -> None:
        shape = dataset.tensor.shape
        for box in contiguous_boxes(shape, start, start + out.size) if shape else [()]:
            self._read_box(dataset, box, out[: box_size(box)].reshape([b - a for a, b in box]))
            out = out[box_size(box) :]

    def _unpack(self, dataset: Dataset, chunk: tuple[int, ...], into: ScratchFile) -> Tiling[Readable]:
        def fetch(box: Box) -> Array:
            values = np.empty([b - a for a, b in box], numpy_dtype(dataset.tensor.dtype))
            self._read_box(dataset, box, values)
            return values

        return write_blocks(dataset.tensor, _block_shape(dataset, chunk), fetch, into)

    def _read_box(self, dataset: Dataset, box: Box, out: Array) -> None:
        key = dataset.tensor.key
        with self._lock, dataset.stream.blame(f"tensor {quoted(key)} cannot be decoded", key):
            handle = self._handle(dataset)
            is_bytes = handle.dtype.kind in "SV"
            kind = handle.get_type() if is_bytes else h5py.h5t.py_create(out.dtype)
            as_bytes(out)[:] = 0  # HDF5 leaves alone what was never written, if the dataset has no fill value
            source, target = handle.get_space(), h5py.h5s.create_simple(out.shape)
            for part in _few_chunks(box, dataset.chunk):
                if part:
                    counts = tuple(b - a for a, b in part)
                    source.select_hyperslab(tuple(a for a, _ in part), counts)
                    target.select_hyperslab(tuple(a - low for (a, _), (low, _) in zip(part, box, strict=True)), counts)
                handle.read(target, source, out, kind)

    def _handle(self, dataset: Dataset) -> Any:
        handle = self._open.pop(dataset.tensor.key, None)
        if handle is None:
            is_cached = dataset.chunk and not needs_scratch(dataset)
            band = _band_size(dataset, dataset.chunk) if dataset.chunk and is_cached else 0
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            access.set_chunk_cache(_CACHE_SLOTS, 2 * band if band <= _MAX_BAND else 0, 0.0)
            handle = h5py.h5d.open(dataset.root.id, dataset.path, access)
        self._open[dataset.tensor.key] = handle
        if len(self._open) > _KEPT_OPEN:
            del self._open[next(iter(self._open))]
        return handle

    def close(self) -> None:
        self._open.clear()
        self._unpacked.close()


def _few_chunks(box: Box, chunk: tuple[int, ...] | None) -> list[Box]:
    """Cut a box by rows, so that no part crosses very many chunks."""
    if chunk is None:
        return [box]
    across = math.prod((stop - start) // n + 1 for (start, stop), n in zip(box[1:], chunk[1:], strict=True))
    rows = chunk[0] * max(_CHUNKS_PER_READ // across, 1)
    first, stop = box[0]
    return [((max(at, first), min(at + rows, stop)), *box[1:]) for at in range(first - first % rows, stop, rows)]
