"""Reading a safetensors file, or the shards that an index lists."""

from __future__ import annotations

from embedckpt.common.dtypes import Array
from embedckpt.common.errors import RequestError
from embedckpt.formats.base import MAX_HEADER_SIZE
from embedckpt.formats.extents import Extent, ExtentReader, Tiling, whole_box
from embedckpt.formats.safetensors import header
from embedckpt.formats.single_file import description, shard_index
from embedckpt.formats.single_file.places import plain_places
from embedckpt.formats.single_file.reading import StoredReader, digest, head, open_input
from embedckpt.storage.files import InputFile, Readable
from embedckpt.storage.location import Location

# In the order in which Hugging Face's loaders look for them.
_NAMES_IN_A_FOLDER = ("model.safetensors", "model.safetensors.index.json")


def recognises(location: Location) -> bool:
    if location.is_folder():
        return any((location / name).is_file() for name in _NAMES_IN_A_FOLDER)
    return _starts_with_a_header(location) or shard_index.shard_suffix(location) == "safetensors"


def _starts_with_a_header(location: Location) -> bool:
    start = head(location, 64)
    size, text = int.from_bytes(start[: header.SIZE_BYTES], "little"), start[header.SIZE_BYTES :].lstrip()
    return 2 <= size < 1 << 32 and text[:1] == b"{" and text[1:].lstrip()[:1] in (b'"', b"}", b"")


def _file_in(folder: Location) -> Location:
    for name in _NAMES_IN_A_FOLDER:
        if (folder / name).is_file():
            return folder / name
    raise RequestError(f"the folder holds no {' or '.join(_NAMES_IN_A_FOLDER)}", file=folder, remedy="name the file")


class SafetensorsReader(StoredReader):
    def __init__(self, location: Location) -> None:
        super().__init__(_file_in(location) if location.is_folder() else location)
        self._reader = ExtentReader(None)
        self._tilings: dict[str, Tiling[Readable]] = {}
        self._metadata: dict[str, str] = {}
        self._descriptions: list[description.Description] = []
        file = open_input(self.location)
        if self.location.name == _NAMES_IN_A_FOLDER[1] or shard_index.shard_suffix(self.location):
            shards = shard_index.keys_by_shard(file.read_all(MAX_HEADER_SIZE), file)
            facts = list(map(self._add, shard_index.open_shards(self.location, shards), shards.values()))
            self._files += [self.location.parent / name for name in shards]
        else:
            facts = [self._add(file, [])]
        self.fingerprint = digest("safetensors", facts)
        # A tool that shards one of our files copies its description into each shard.
        described = self._descriptions[0] if self._descriptions else description.Description()
        if any(other != described for other in self._descriptions):
            raise RequestError(
                "the shards were written apart, and describe different checkpoints",
                file=self.location,
                remedy="name one shard at a time",
            )
        self._describe("safetensors", described, {"metadata": self._metadata} if self._metadata else {})

    def _add(self, file: InputFile, promised: list[str]) -> str:
        """List a file's tensors, and return its fingerprint."""
        found = header.read(file)
        for key in promised:
            if key not in found.offsets:
                raise shard_index.broken_promise(file, key)
        self._list(found.tensors, file)
        for tensor in found.tensors:
            place = whole_box(tensor), file, found.offsets[tensor.key], tensor.nbytes
            self._tilings[tensor.key] = Tiling[Readable](tensor, [Extent(tensor.key, *place)])
        self._metadata |= found.metadata
        if (text := self._metadata.pop(description.KEY, None)) is not None:
            self._descriptions.append(description.parse(text, file, checksum=True))
        listing = [(tensor.key, tensor.dtype, tensor.shape) for tensor in found.tensors]
        return digest(listing, found.offsets, found.metadata, file.stamp)

    def places(self) -> dict[str, tuple[Location, int]]:
        return plain_places(self._tilings)

    def _read_stored(self, key: str, start: int, out: Array) -> None:
        self._reader.read(self._tilings[key], start, out)

    def check(self) -> None:
        """The format has no checksums."""

    def close(self) -> None:
        """No file is held open."""
