"""What `row_pointers` means: where in the id buffers each core's entries for each shard lie.

It is not a usual CSR index. Each (core, minibatch) has a block of one number per shard, filled up to a multiple
of 8 with spare numbers. Each number is the end of a segment, which begins at the number before it rounded up
to 8. Whatever lies outside the segments, or after the last block, may be uninitialised memory.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError, quoted, suggestion
from embedckpt.common.ranges import round_up
from embedckpt.layout.placement import MAX_SHARDS
from embedckpt.optimizers.checks import element, wrong_shape

POINTER_MODES = ("absolute", "relative")

_ALIGNMENT = 8
#: With minibatching on, JAX allocates this many blocks per core, however many it uses.
_JAX_BLOCKS_PER_CORE = 64
_CHECK_TOPOLOGY = "check the number of devices, the cores per device, the number of minibatches and the pointer mode"


@dataclass(frozen=True, slots=True)
class Topology:
    devices: int
    cores_per_device: int
    minibatches: int
    #: "absolute": a pointer counts from the start of its device's buffer. "relative": of its core's equal share.
    pointers: str

    def __post_init__(self) -> None:
        if self.pointers not in POINTER_MODES:
            raise RequestError(
                f"unknown pointer mode {quoted(self.pointers)}", remedy=suggestion(self.pointers, POINTER_MODES)
            )
        if self.cores_per_device < 1 or not 0 < self.shards <= MAX_SHARDS or self.shards.bit_count() != 1:
            raise RequestError(
                "impossible topology for a CSR batch",
                expected=f"a number of cores that is a power of two, at most {MAX_SHARDS:,}",
                found=str(self),
            )
        relative = self.pointers == "relative"
        if self.minibatches < 1 or (relative and self.minibatches > 1):
            raise RequestError(
                "num_minibatches_per_physical_sparse_core is out of range",
                tensor="num_minibatches_per_physical_sparse_core",
                expected="1, since a batch with relative pointers has no minibatches" if relative else "1 or more",
                found=f"{self.minibatches:,}",
            )

    def __str__(self) -> str:
        return f"{self.devices:,} x {self.cores_per_device:,} cores"

    @property
    def shards(self) -> int:
        return self.devices * self.cores_per_device

    @property
    def block(self) -> int:
        return round_up(self.shards, _ALIGNMENT)


@dataclass(frozen=True, slots=True, eq=False)
class Segments:
    """The segments that are not empty, in the order of the buffers."""

    #: As positions in all devices' buffers, concatenated.
    begins: Array
    lengths: Array
    #: The core, counted over all devices, whose samples these are.
    cores: Array
    #: The shard that holds the rows.
    shards: Array

    def positions(self, within: range) -> Array:
        """The positions of the entries in a stretch of the buffers, counted from its start."""
        begins, ends = (edges.clip(within.start, within.stop) for edges in (self.begins, self.begins + self.lengths))
        lengths = ends - begins
        positions = np.repeat(begins - within.start - (np.cumsum(lengths) - lengths), lengths)
        positions += np.arange(len(positions))
        return positions


def find_segments(row_pointers: Array, buffer_size: int, topology: Topology) -> Segments:
    """Check and follow the pointers into buffers of `buffer_size` entries for all devices together."""
    relative = topology.pointers == "relative"
    per_core = topology.minibatches * topology.block
    used = topology.cores_per_device * per_core
    held, uneven = divmod(row_pointers.size, topology.devices)
    if uneven or held < used or (relative and held > used):
        expected = f"{'' if relative else 'at least '}{used:,} numbers per device, for {topology}"
        raise wrong_shape("row_pointers", row_pointers, expected, _CHECK_TOPOLOGY)
    parts = topology.shards if relative else topology.devices  # pointers start again from 0 in each
    part_size, uneven = divmod(buffer_size, parts)
    if uneven:
        raise RequestError(
            f"sorted_token_ids cannot be shared equally by {topology}",
            tensor="sorted_token_ids",
            expected=f"a multiple of {parts:,} entries",
            found=f"{buffer_size:,}",
            remedy=_CHECK_TOPOLOGY,
        )

    given = row_pointers.reshape(topology.devices, held)[:, :used].reshape(parts, -1)
    ends = given.astype(np.int64)
    previous = np.zeros_like(ends)
    previous[:, 1:] = ends[:, :-1]
    begins = (previous + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    filled = (ends != begins) & (ends != previous)
    is_spare = np.arange(ends.shape[1]) % topology.block >= topology.shards
    backwards, beyond = filled & (ends < begins), filled & (ends > part_size)
    wrong = backwards | beyond | (filled & is_spare)
    if wrong.any():
        index = int(wrong.argmax())
        begin = int(begins.flat[index])
        if backwards.flat[index]:
            fault, expected = "runs backwards", f"at least {begin:,}, where its segment begins"
        elif beyond.flat[index]:
            fault, expected = "runs past the buffer", f"at most {part_size:,}"
        else:
            fault, expected = f"ends a segment for a shard that {topology} do not have", f"{begin:,}"
        raise RequestError(
            f"{element('row_pointers', row_pointers.shape, index // used * held + index % used)} {fault}",
            tensor="row_pointers",
            expected=expected,
            found=f"{int(given.flat[index]):,}",
            remedy=_CHECK_TOPOLOGY,
        )
    numbers = np.flatnonzero(filled)
    return Segments(
        begins.take(numbers) + numbers // ends.shape[1] * part_size,
        (ends - begins).take(numbers),
        numbers // per_core,
        numbers % topology.block,
    )


def could_be(row_pointers: Array, buffer_size: int, topology: Topology) -> bool:
    """Whether the pointers make sense for this topology."""
    try:
        find_segments(row_pointers, buffer_size, topology)
    except RequestError:
        return False
    return True


def concatenated_devices(row_pointers: Array, buffer_size: int, one_device: Topology) -> int:
    """The number of devices behind buffers that have no device axis.

    JAX concatenates its devices' buffers, and the number of its pointers tells how many there are. Any other
    number of pointers is one device's. One device's absolute pointers can have a tail of any length, so where
    both readings hold the batch is refused.
    """
    cores, relative = one_device.cores_per_device, one_device.pointers == "relative"
    blocks = 1 if relative else _JAX_BLOCKS_PER_CORE
    cells = row_pointers.size // blocks  # shards * max(shards, 8)
    shards = min(math.isqrt(cells), cells // _ALIGNMENT)
    if shards <= cores or shards.bit_count() != 1 or row_pointers.size != blocks * shards * max(shards, _ALIGNMENT):
        return 1
    if not could_be(row_pointers, buffer_size, one_device):
        return shards // cores
    raise RequestError(
        f"row_pointers could be those of one device or of {shards // cores:,}",
        tensor="row_pointers",
        remedy="give the CSR arrays a leading device axis",
    )
