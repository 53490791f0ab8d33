"""Writing one checkpoint."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from embedckpt.common.checksums import CRC32C
from embedckpt.common.dtypes import Array
from embedckpt.common.errors import ConflictError, RequestError, listed
from embedckpt.common.sizes import format_size
from embedckpt.formats.base import MAX_HEADER_SIZE, Contents
from embedckpt.formats.bundle import installing
from embedckpt.formats.bundle.arrangement import arrange, choose_prefix
from embedckpt.formats.bundle.framing import encoded_crc, flat_boxes
from embedckpt.formats.bundle.index import build_index
from embedckpt.formats.bundle.prefix import Prefix
from embedckpt.formats.bundle.side_file import encode_annotation
from embedckpt.formats.bundle.state import STATE_NAME, state_with
from embedckpt.formats.bundle.stored import Stored
from embedckpt.formats.extent_writer import ExtentWriter, Writable
from embedckpt.formats.extents import Extent, Tiling
from embedckpt.storage import publish
from embedckpt.storage.files import InputFile, OutputFile, write_file
from embedckpt.storage.location import Location
from embedckpt.storage.staging import Staging, is_staging, sweep_staging


@contextmanager
def open_writer(output: Location, contents: Contents, overwrite: bool) -> Iterator[BundleWriter]:
    """A writer of the folder `output`. With `overwrite`, one prefix in it and its `checkpoint` file are replaced."""
    arranged, sizes = arrange(contents.tensors, output)
    name = choose_prefix(contents)
    if output.is_folder():
        with publish.sole_publisher(output):
            sweep_staging(output)
            installing.settle(output)
            _refuse_occupied(Prefix(output, name), overwrite)
    else:
        _refuse_file(output)
    with Staging(output) as staging:
        staged = Prefix(staging.folder / "output", name)
        staged.folder.make_folder()
        yield BundleWriter(staged, output, overwrite, arranged, sizes, contents.annotation)


def check_output(output: Location, contents: Contents, overwrite: bool) -> None:
    arrange(contents.tensors, output)
    _refuse_file(output)
    _refuse_occupied(Prefix(output, choose_prefix(contents)), overwrite)


def _refuse_file(output: Location) -> None:
    if output.exists() and not output.is_folder():
        raise RequestError(
            "the output is a file, and a TensorFlow checkpoint is a folder", file=output, remedy="choose another output"
        )


def _occupants(folder: Location) -> list[str]:
    return [name for name in folder.names() if not is_staging(name)]


def _refuse_occupied(target: Prefix, overwrite: bool) -> None:
    if not overwrite and (names := _occupants(target.folder)):
        raise RequestError(
            "the output exists, and is not empty",
            file=target.folder,
            found=listed(names),
            remedy="choose another output, or pass --overwrite",
        )
    for location in (*target.parts(), target.folder / STATE_NAME):
        if location.is_folder():
            raise RequestError(
                "a folder is where a file of the checkpoint must go", file=location, remedy="choose another output"
            )


class BundleWriter:
    def __init__(
        self,
        staged: Prefix,
        output: Location,
        overwrite: bool,
        arranged: list[Stored],
        sizes: list[int],
        annotation: str | None,
    ) -> None:
        self._staged = staged
        self._output = output
        self._overwrite = overwrite
        self._arranged = arranged
        self._annotation = annotation
        # Their real names hold their count, which is settled when they are published.
        self._files = [OutputFile(staged.folder.parent / str(shard), size) for shard, size in enumerate(sizes)]
        self._tilings = {stored.tensor.key: self._tile(stored) for stored in arranged}
        self._extents = ExtentWriter(CRC32C)

    def _tile(self, stored: Stored) -> Tiling[Writable]:
        tensor, blocks = stored.tensor, stored.blocks
        extents: list[Extent[Writable]] = [
            Extent(tensor.key, box, self._files[block.shard], block.offset, block.size)
            for block, box in zip(blocks, flat_boxes(tensor, blocks), strict=True)
        ]
        return Tiling(tensor, extents)

    def write(self, key: str, start: int, values: Array) -> None:
        self._extents.write(self._tilings[key], start, values)

    def publish(self) -> None:
        tensors = [self._with_checksums(stored) for stored in self._arranged]
        if not self._output.is_folder():
            self._finish(tensors, len(self._files))
            publish.publish(self._staged.folder, self._output, overwrite=False)
            return
        with publish.sole_publisher(self._output):
            installing.settle(self._output)
            if not self._overwrite and _occupants(self._output):
                raise ConflictError(
                    "another process wrote this output first",
                    file=self._output,
                    remedy="choose another output, or pass --overwrite",
                )
            old_shards, _ = installing.current(Prefix(self._output, self._staged.name)) or (0, "")
            # One more data file, an empty one, keeps the new names apart from the old.
            digest = self._finish(tensors, len(self._files) + (old_shards == len(self._files)))
            installing.install(self._staged, self._output, digest)

    def _with_checksums(self, stored: Stored) -> Stored:
        tensor = stored.tensor
        crcs = [self._extents.checksum(extent) for extent in self._tilings[tensor.key].extents]
        if tensor.encoded_size is not None:
            crcs = [encoded_crc(tensor, block, InputFile(self._files[block.shard].location)) for block in stored.blocks]
        if not crcs:
            return stored
        return Stored(tensor, [block._replace(crc=crc) for block, crc in zip(stored.blocks, crcs, strict=True)])

    def _finish(self, tensors: list[Stored], shards: int) -> str:
        """Complete the staged folder and make it durable. Returns the digest of its index."""
        staged = self._staged
        index = build_index(shards, tensors)
        digest = hashlib.sha256(index).hexdigest()
        self._write_metadata(staged.index, index)
        if self._annotation is not None:
            self._write_metadata(staged.side_file(digest), encode_annotation(self._annotation, digest))
        write_file(staged.folder / STATE_NAME, state_with(self._output, staged.name))
        for shard, file in enumerate(self._files):
            publish.move(file.location, staged.data(shard, shards))
        for shard in range(len(self._files), shards):
            write_file(staged.data(shard, shards), b"")
        publish.sync_tree(staged.folder)
        return digest

    def _write_metadata(self, location: Location, data: bytes) -> None:
        if len(data) > MAX_HEADER_SIZE:
            raise RequestError(
                f"{location.name} would be too large to read back",
                file=self._output,
                expected=f"at most {format_size(MAX_HEADER_SIZE)}",
                found=format_size(len(data)),
                remedy="write fewer tensors, or fewer shards",
            )
        write_file(location, data)
