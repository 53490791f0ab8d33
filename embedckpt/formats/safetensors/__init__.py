"""safetensors: a JSON header and then raw values, in one file or in Hugging Face's indexed shards."""

from __future__ import annotations

from embedckpt.formats.base import Reader
from embedckpt.formats.safetensors.reader import SafetensorsReader, recognises
from embedckpt.formats.safetensors.writer import open_writer
from embedckpt.formats.single_file.placed import check_output, pack
from embedckpt.formats.single_file.writing import can_hold
from embedckpt.storage.location import Location
from embedckpt.storage.scratch import Scratch

__all__ = ["can_hold", "check_output", "open_reader", "open_writer", "pack", "recognises"]


def open_reader(location: Location, step: int | None, scratch: Scratch) -> Reader:
    return SafetensorsReader(location)
