"""Where each tensor of a new checkpoint goes. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from embedckpt.common.dtypes import ENCODED, numpy_dtype
from embedckpt.common.errors import RequestError, quoted
from embedckpt.common.sizes import MIB
from embedckpt.formats.base import MAX_RANK, Box, Contents, Tensor
from embedckpt.formats.bundle.index import SLICE_SIZES, full_box, key_bytes
from embedckpt.formats.bundle.schema import DTYPE_NUMBERS
from embedckpt.formats.bundle.slices import describe_gaps, find_gaps
from embedckpt.formats.bundle.stored import Block, Stored
from embedckpt.formats.extents import box_size

#: A data file grows past this only to hold one block, or to keep the files few.
DATA_FILE_SIZE = 128 * MIB

_MOST_FULL_FILES = 4096
_MAX_PREFIX_SIZE = 200  # leaves room for the suffixes in a file name of 255 bytes

# TensorFlow can put a tensor together from slices only if it has one of these types.
_REASSEMBLED = frozenset(
    {"float32", "float64", "bfloat16", "complex64", "complex128", "bool"}
    | {"int4", "int8", "int16", "int32", "int64", "uint4", "uint8", "qint8", "quint8", "qint32"}
)


def can_hold(tensor: Tensor) -> bool:
    """Whether a TensorFlow checkpoint can hold a tensor of this key, type and rank."""
    return _objection(tensor) is None


def _objection(tensor: Tensor) -> str | None:
    if tensor.dtype not in DTYPE_NUMBERS:
        return f"TensorFlow has no type {quoted(tensor.dtype)}"
    if len(tensor.shape) > MAX_RANK:
        return f"it has more than {MAX_RANK} axes"
    if not tensor.key or tensor.key.startswith("\0"):
        return "a key cannot be empty, or begin with a zero byte"
    try:
        if key_bytes(tensor.key).decode("utf-8", "surrogateescape") == tensor.key:
            return None
    except UnicodeError:
        pass
    return "its key is not valid Unicode"


def choose_prefix(contents: Contents) -> str:
    """The source's own prefix, if it is a plain file name that TensorFlow will not take for a pattern."""
    name = contents.attributes.get("prefix")
    if (
        isinstance(name, str)
        and name.isprintable()
        and 0 < len(name.encode()) <= _MAX_PREFIX_SIZE
        and not name.startswith(".")
        and not set(name) & set("/\\*?[")
    ):
        return name
    return "ckpt" if contents.step is None or contents.step < 0 else f"ckpt-{contents.step}"


def arrange(tensors: Sequence[Tensor], output: object) -> tuple[list[Stored], list[int]]:
    """Each tensor's blocks, their CRCs still unknown, and the size of each data file."""
    _refuse_unfit(tensors, output)
    limit = max(DATA_FILE_SIZE, sum(tensor.nbytes for tensor in tensors) // _MOST_FULL_FILES)
    arranged, sizes = [], [0]
    for tensor in sorted(tensors, key=lambda tensor: key_bytes(tensor.key)):
        blocks = []
        for box, size in _pieces(tensor, output):
            if size and sizes[-1] and sizes[-1] + size > limit:
                sizes.append(0)
            blocks.append(Block(box, len(sizes) - 1, sizes[-1], size, 0))
            sizes[-1] += size
        arranged.append(Stored(tensor, blocks))
    return arranged, sizes


def _refuse_unfit(tensors: Sequence[Tensor], output: object) -> None:
    uses = Counter(tensor.key for tensor in tensors)
    for tensor in tensors:
        if objection := ("another has the same key" if uses[tensor.key] > 1 else _objection(tensor)):
            raise RequestError(
                f"tensor {quoted(tensor.key)} cannot go into a TensorFlow checkpoint: {objection}",
                file=output,
                tensor=tensor.key,
                remedy="leave it out with --tables-only, or write another format",
            )


def _pieces(tensor: Tensor, output: object) -> list[tuple[Box, int]]:
    """The box and the bytes of each block of a tensor."""
    whole = [(full_box(tensor.shape), tensor.nbytes)]
    if not tensor.slices:
        return whole
    if gaps := find_gaps(tensor.shape, tensor.slices):
        message = f"{describe_gaps(tensor, gaps)}: its slices do not cover it"
        raise RequestError(message, file=output, tensor=tensor.key, remedy="use a source that has all its slices")
    boxes = sorted(tensor.slices)
    if tensor.dtype in ENCODED:
        sizes = tensor.details.get(SLICE_SIZES)
        known = isinstance(sizes, list | tuple) and all(type(size) is int and size > 0 for size in sizes)
        if known and sizes and len(sizes) == len(boxes) and sum(sizes) == tensor.nbytes:
            return list(zip(boxes, sizes, strict=True))
        return whole
    if tensor.dtype not in _REASSEMBLED:
        return whole
    itemsize = numpy_dtype(tensor.dtype).itemsize
    return [(box, box_size(box) * itemsize) for box in boxes if box_size(box)] or whole
