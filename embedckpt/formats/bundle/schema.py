"""TensorFlow's messages and its numbers for element types."""

from __future__ import annotations

from embedckpt.common.protos import message_classes

_CLASSES = message_classes(
    "bundle",
    {
        "Version": ["1 int32 producer", "2 int32 min_consumer", "3 repeated int32 bad_consumers"],
        "Header": ["1 int32 num_shards", "2 int32 endianness", "3 Version version"],
        "Dim": ["1 int64 size"],
        "Shape": ["2 repeated Dim dim", "3 bool unknown_rank"],
        "Span": ["1 int64 start", "2 optional int64 length"],
        "Slice": ["1 repeated Span extent"],
        "Entry": [
            "1 int32 dtype",
            "2 Shape shape",
            "3 int32 shard_id",
            "4 int64 offset",
            "5 int64 size",
            "6 fixed32 crc32c",
            "7 repeated Slice slices",
        ],
        "State": [
            "1 string model_checkpoint_path",
            "2 repeated string all_model_checkpoint_paths",
            "3 repeated double all_model_checkpoint_timestamps",
            "4 double last_preserved_timestamp",
        ],
    },
)
Header, Entry, State = _CLASSES["Header"], _CLASSES["Entry"], _CLASSES["State"]

#: The version of the bundle format that is read and written.
VERSION = 1

DTYPE_NAMES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    7: "string",
    8: "complex64",
    9: "int64",
    10: "bool",
    11: "qint8",
    12: "quint8",
    13: "qint32",
    14: "bfloat16",
    15: "qint16",
    16: "quint16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    21: "variant",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    26: "float8_e4m3fnuz",
    27: "float8_e4m3b11fnuz",
    28: "float8_e5m2fnuz",
    29: "int4",
    30: "uint4",
    31: "int2",
    32: "uint2",
    33: "float4_e2m1fn",
}
DTYPE_NUMBERS = {name: number for number, name in DTYPE_NAMES.items()}
