"""Writing one step. Chunks are raw, so each window goes straight to its place in their files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from embedckpt.common.checksums import CRC32C
from embedckpt.common.dtypes import Array, numpy_dtype
from embedckpt.common.errors import ConflictError, RequestError
from embedckpt.formats.base import Contents, Tensor
from embedckpt.formats.extent_writer import ExtentWriter, Writable
from embedckpt.formats.extents import Extent, Tiling, box_size, crc_of, whole_box
from embedckpt.formats.orbax import folders, names, zarr
from embedckpt.formats.orbax.arrangement import Arrangement, NewTree, arrange
from embedckpt.formats.orbax.chunks import CRC_SIZE, box_at, positions
from embedckpt.formats.orbax.decoding import Zeros
from embedckpt.formats.orbax.new_metadata import metadata_files
from embedckpt.storage.files import OutputFile, write_file
from embedckpt.storage.kvstore import move_into_ocdbt
from embedckpt.storage.location import Location
from embedckpt.storage.publish import publish, sync_tree
from embedckpt.storage.staging import Staging, is_staging


@contextmanager
def open_writer(output: Location, contents: Contents, overwrite: bool) -> Iterator[OrbaxWriter]:
    """Write a step into the folder `output`. With `overwrite`, that one step is replaced and nothing else."""
    step = arrange(contents)
    _refuse_occupied(output, step.step_name, overwrite)
    with Staging(output) as staging:
        yield OrbaxWriter(output, step, contents.annotation, staging.folder, overwrite)


def check_output(output: Location, contents: Contents, overwrite: bool) -> None:
    _refuse_occupied(output, arrange(contents).step_name, overwrite)


def _refuse_occupied(output: Location, step_name: str, overwrite: bool) -> None:
    for place in (output, output / step_name):
        if place.exists() and not place.is_folder():
            raise RequestError("a file is where a folder has to be", file=place, remedy="choose another output")
    if folders.is_checkpoint(output):
        remedy = "name a new folder, or the one that holds the steps"
        raise RequestError("the output is itself a checkpoint, not a folder of steps", file=output, remedy=remedy)
    if not overwrite and not all(map(is_staging, output.names())):
        remedy = f"choose another output, or pass --overwrite to write step {step_name} there"
        raise RequestError("the output exists already", file=output, remedy=remedy)


@dataclass(frozen=True, slots=True)
class _NewChunk:
    extent: Extent[Writable]
    #: The zero bytes between the values and the CRC, in a chunk at the array's edge.
    padding: int

    def seal(self, checksum: int) -> None:
        checksum = crc_of(CRC32C, Zeros(self.padding), 0, self.padding, checksum)
        self.extent.file.write_at(self.extent.size + self.padding, checksum.to_bytes(CRC_SIZE, "little"))


class OrbaxWriter:
    """A `formats.base.Writer`."""

    def __init__(
        self, output: Location, step: Arrangement, annotation: str | None, staging: Location, overwrite: bool
    ) -> None:
        #: The step's folder, once it is published.
        self.location = output / step.step_name
        self._output, self._overwrite = output, overwrite
        self._root = staging / "root"
        self._step = self._root / step.step_name
        self._loose = staging / "loose"
        self._extents = ExtentWriter(CRC32C)
        self._tilings: dict[str, Tiling[Writable]] = {}
        self._chunks: list[_NewChunk] = []
        self._files: list[Extent[Writable]] = []
        self._for_databases: dict[Location, list[tuple[str, Location]]] = {}
        texts = metadata_files(step) | ({} if annotation is None else {names.ANNOTATION: annotation})
        for path, text in texts.items():
            _write_text(self._step / path, text)
        if step.attributes.root_metadata is not None:
            _write_text(self._root / names.ROOT_METADATA, step.attributes.root_metadata)
        for tree in step.trees:
            for array in tree.arrays:
                self._add_array(tree, names.array_prefix(names.array_name(array.path)), array.tensor)
        for tensor in step.files:
            file = OutputFile(_with_folder(self._step / tensor.key))
            self._files.append(Extent(tensor.key, whole_box(tensor), file, 0, tensor.size))
            self._tilings[tensor.key] = Tiling(tensor, self._files[-1:])

    def write(self, key: str, start: int, values: Array) -> None:
        self._extents.write(self._tilings[key], start, values)

    def publish(self) -> None:
        for file in self._files:
            self._extents.checksum(file)  # raises unless all of it was written
        for chunk in self._chunks:
            chunk.seal(self._extents.checksum(chunk.extent))
        for folder, files in self._for_databases.items():
            move_into_ocdbt(folder, files)
        sync_tree(self._root)
        if not self._output.exists():
            publish(self._root, self._output, overwrite=False)
            return
        has_steps = not all(map(is_staging, self._output.names()))
        publish(self._step, self.location, overwrite=self._overwrite)
        root_metadata = (self._root / names.ROOT_METADATA).parent
        if root_metadata.exists() and not has_steps:
            with suppress(ConflictError):
                publish(root_metadata, self._output / root_metadata.name, overwrite=False)

    def _add_array(self, tree: NewTree, prefix: str, tensor: Tensor) -> None:
        array, itemsize = zarr.for_writing(tensor), numpy_dtype(tensor.dtype).itemsize
        _write_text(self._place(tree, prefix + zarr.METADATA_KEY[3]), json.dumps(zarr.describe(array)))
        extents: list[Extent[Writable]] = []
        for position in positions(array.shape, array.chunk_shape):
            file = OutputFile(_with_folder(self._place(tree, prefix + array.key(position))))
            box = box_at(position, array.chunk_shape, array.shape)
            extents.append(Extent(tensor.key, box, file, 0, box_size(box) * itemsize))
        self._chunks += [_NewChunk(extent, array.chunk_nbytes - extent.size) for extent in extents]
        self._tilings[tensor.key] = Tiling(tensor, extents)

    def _place(self, tree: NewTree, key: str) -> Location:
        """Where the value of a key is written: in its own place, or under a number until its database is made."""
        folder = self._step / tree.item
        if not tree.is_ocdbt:
            return folder / key
        number = sum(map(len, self._for_databases.values()))
        self._for_databases.setdefault(folder, []).append((key, self._loose / str(number)))
        return self._loose / str(number)


def _with_folder(location: Location) -> Location:
    location.parent.make_folder()
    return location


def _write_text(location: Location, text: str) -> None:
    write_file(_with_folder(location), text.encode(errors="surrogatepass"))
