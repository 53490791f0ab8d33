"""Reading small JSON files so that whatever is wrong with one becomes a clear error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from embedckpt.common.errors import DamagedDataError, RequestError
from embedckpt.common.records import parse_json
from embedckpt.common.sizes import format_size
from embedckpt.formats.base import MAX_HEADER_SIZE
from embedckpt.storage.files import Readable
from embedckpt.storage.kvstore import read_range

COPY_AGAIN = "copy the whole checkpoint again, or use another step"

T = TypeVar("T")


@contextmanager
def parsing(what: str, file: object, tensor: str | None = None) -> Iterator[None]:
    """Within this, an absent field or a ValueError is damage to `what`."""
    try:
        yield
    except (KeyError, ValueError) as error:
        found = f"no field {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedDataError(f"{what} is damaged", file=file, tensor=tensor, found=found, remedy=COPY_AGAIN) from None


def typed(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ValueError(f"a value of type {type(value).__name__} in place of a {kind.__name__}")
    return value


def read_text(file: Readable) -> str:
    if file.size > MAX_HEADER_SIZE:
        expected, found = f"at most {format_size(MAX_HEADER_SIZE)}", format_size(file.size)
        raise RequestError("the metadata is too large", file=file, expected=expected, found=found)
    with parsing("the file", file):
        return read_range(file, 0, file.size).decode(errors="surrogatepass")


def read_object(file: Readable | None) -> dict[str, Any]:
    """The JSON object in a file; an empty one if there is no file."""
    with parsing("the file", file):
        return typed(dict, parse_json(read_text(file))) if file else {}
