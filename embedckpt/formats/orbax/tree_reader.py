"""Reading the metadata of one tree: its leaves, and where their arrays are."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from embedckpt.common.errors import DamagedDataError, RequestError, quoted
from embedckpt.common.records import parse_json
from embedckpt.formats.base import MAX_NESTING, Tensor
from embedckpt.formats.orbax import chunk_files, names, zarr
from embedckpt.formats.orbax.chunk_files import ChunkFiles
from embedckpt.formats.orbax.chunks import Database, StoredArray
from embedckpt.formats.orbax.documents import COPY_AGAIN, parsing, read_object, read_text, typed
from embedckpt.formats.orbax.ocdbt import OcdbtValues
from embedckpt.formats.orbax.records import Constant, Leaf, Path, TreeNotes, stored
from embedckpt.storage.files import InputFile, Readable
from embedckpt.storage.kvstore import OCDBT_MANIFEST, held
from embedckpt.storage.location import Location

_WITH_DATA = ("jax.Array", "np.ndarray", "scalar", "string")
_DESCRIPTOR = re.compile(r"descriptor/(descriptor\.pbtxt|uuid-[^/]*)")
_OCDBT_FILE = re.compile(r"(d|ocdbt\.process_[^/]*)/.*", re.DOTALL)


class Tree:
    """One item that has a `_METADATA` file. `files` are those in its folder, by relative path. See `ChunkFiles`."""

    def __init__(self, item: str, folder: Location, files: dict[str, InputFile], skimmed: Iterable[str]) -> None:
        self.item = item
        self.is_ocdbt = OCDBT_MANIFEST in files
        self.arrays: list[StoredArray] = []
        self.constants: list[Constant] = []
        self._files = files
        self.chunk_files = ChunkFiles(folder, files, skimmed)
        if self.is_ocdbt:
            self.chunk_files.pin_all()
        metadata = read_object(files[names.TREE_METADATA])
        self._version = 3 if metadata.get("use_zarr3") else 2
        self._database = Database(
            folder,
            OcdbtValues(folder, files) if self.is_ocdbt else self.chunk_files,
            may_lack_chunks=metadata.get("store_array_data_equal_to_fill_value", False) is False,
        )
        self._shardings = read_object(files.get(names.SHARDING))
        self._strings = read_object(files.get(names.STRINGS))
        self._extras = _ext_metadata(files)
        with parsing("the file", files[names.TREE_METADATA]):
            leaves = [_leaf(entry) for entry in typed(dict, metadata["tree_metadata"]).values()]
        keys = (names.array_prefix(names.array_name(leaf[0])) + zarr.METADATA_KEY[self._version] for leaf in leaves)
        for leaf, file in zip(leaves, held(list(map(self._database.values.get, keys))), strict=True):
            self._add(*leaf, file)
        is_large = sum(array.zarr.stored_values for array in self.arrays) > chunk_files.MOST_PINNED_AT_ONCE
        self.chunk_files.pin_all(but=[array.prefix[:-1] for array in self.arrays if is_large])
        custom, rich = metadata.get("custom_metadata"), metadata.get("value_metadata_tree")
        self.notes = TreeNotes(
            None if custom is None else json.dumps(custom),
            None if rich is None else json.dumps(rich),
            None if rich is None else names.leaves_digest(leaf[:2] for leaf in leaves),
        )

    def own_files(self) -> list[str]:
        """Those pinned so far that are this tree's storage, rather than something that lies beside it."""
        prefixes = set() if self.is_ocdbt else {array.prefix for array in self.arrays}
        return [
            path
            for path in self._files
            if path[: path.find("/") + 1] in prefixes
            or path.partition("/")[0] in names.TREE_ENTRIES
            or (self.is_ocdbt and _OCDBT_FILE.fullmatch(path))
            or any(path[: slash.end()] in prefixes for slash in re.finditer("/", path))
            or _DESCRIPTOR.fullmatch(path)
        ]

    def _add(self, path: Path, value_type: str, is_stored: bool, file: Readable | None) -> None:
        """`file` holds the leaf's Zarr metadata, if it has any."""
        name = names.array_name(path)
        key = names.inside(self.item, name)
        if not is_stored and value_type in _WITH_DATA:
            raise self._unsupported(key, "is kept in the msgpack file of an early Orbax")
        if not is_stored:
            self.constants.append(Constant(self.item, path, value_type))
        elif value_type == "string":
            with parsing(f"the text of leaf {quoted(key)}", self._database.folder / names.STRINGS, key):
                self.constants.append(Constant(self.item, path, value_type, typed(str, self._strings[name])))
        else:
            self.arrays.append(self._array(key, name, path, value_type, file))

    def _array(self, key: str, name: str, path: Path, value_type: str, file: Readable | None) -> StoredArray:
        database, prefix = self._database, names.array_prefix(name)
        if file is None and value_type not in _WITH_DATA:
            raise self._unsupported(key, f"has the custom type {quoted(value_type)}")
        if file is None:
            message = f"tensor {quoted(key)} is missing"
            raise DamagedDataError(message, file=database.folder, tensor=key, remedy=COPY_AGAIN)
        with parsing(f"the Zarr metadata of tensor {quoted(key)}", file, key):
            text = read_text(file)
            metadata = typed(dict, parse_json(text))
            array = zarr.parse(key, self._version, metadata, may_lack_chunks=database.may_lack_chunks)
        with parsing("the file", self._files.get(names.SHARDING)):
            sharding = typed(str, self._shardings.get(names.sharding_key(name), "")) or None
        leaf = Leaf(self.item, path, value_type, sharding, array.shape if sharding else None, self._extras.get(name))
        tensor = Tensor(key, array.dtype, array.shape, details=stored(leaf))
        return StoredArray(tensor, array, database, prefix, text if array.unusual else "")

    def _unsupported(self, key: str, why: str) -> RequestError:
        remedy = "restore it with Orbax, and save it again as an array"
        return RequestError(f"leaf {quoted(key)} {why}", file=self._database.folder, tensor=key, remedy=remedy)


def _leaf(entry: Any) -> tuple[Path, str, bool]:
    """The path, the value type, and whether anything is stored."""
    keys, value = typed(list, typed(dict, entry)["key_metadata"]), typed(dict, entry["value_metadata"])
    if not 0 < len(keys) <= MAX_NESTING:
        raise ValueError(f"a leaf {len(keys):,} keys deep, where the limit is {MAX_NESTING}")
    is_stored = not typed(bool, value.get("skip_deserialize", False))
    return tuple(map(_key, keys)), typed(str, value["value_type"]), is_stored


def _key(entry: Any) -> str | int:
    key, kind = typed(str, typed(dict, entry)["key"]), entry["key_type"]
    if kind == names.DICT_KEY:
        return key
    if kind != names.INDEX_KEY or not re.fullmatch(r"0|[1-9][0-9]{0,8}", key):
        raise ValueError(f"the key {quoted(key)} with a type that does not fit it")
    return int(key)


def _ext_metadata(files: Mapping[str, InputFile]) -> dict[str, Mapping[str, Any]]:
    found: dict[str, Mapping[str, Any]] = {}
    previous = None
    for file in held([file for path, file in files.items() if path.startswith(f"{names.ARRAY_METADATA}/process_")]):
        if (text := read_text(file)) == previous:
            continue  # each of a job's processes writes one, and they rarely differ
        previous = text
        with parsing("the file", file):
            for entry in typed(list, typed(dict, parse_json(text))["array_metadatas"]):
                array = typed(dict, typed(dict, entry)["array_metadata"])
                if array.get("ext_metadata"):
                    found[typed(str, array["param_name"])] = typed(dict, array["ext_metadata"])
    return found
