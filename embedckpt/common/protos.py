"""Protobuf message classes from a compact schema, so that no generated code ties us to one runtime.

Each schema lives in a pool of its own, and cannot clash with TensorFlow's in the same process.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(
    package: str, messages: Mapping[str, Sequence[str]], enums: Mapping[str, Mapping[str, int]] | None = None
) -> dict[str, Any]:
    """Build proto3 classes. A field is `NUMBER [repeated | optional | oneof:GROUP] TYPE NAME`.

    TYPE is a scalar type, a message or enum of this schema, or `map<KEY,VALUE>`.

    >>> Point = message_classes("demo", {"Point": ["1 int64 x", "2 repeated string tags"]})["Point"]
    >>> Point(x=3).SerializeToString()
    b'\\x08\\x03'
    """
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    enums = enums or {}
    for name, values in enums.items():
        # A message around each enum keeps their labels apart.
        enum = file.message_type.add(name=f"{name}Scope").enum_type.add(name=name)
        for label, number in values.items():
            enum.value.add(name=label, number=number)
    for name, fields in messages.items():
        _describe(file.message_type.add(name=name), fields, enums)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)  # type: ignore[no-untyped-call,unused-ignore]
    found = pool.FindFileByName(file.name)  # type: ignore[no-untyped-call,unused-ignore]
    return {name: message_factory.GetMessageClass(found.message_types_by_name[name]) for name in messages}


def _describe(message: descriptor_pb2.DescriptorProto, fields: Sequence[str], enums: Collection[str]) -> None:
    groups: list[str] = []
    optional = []
    for line in fields:
        number, *modifiers, kind, name = line.split()
        field = message.field.add(name=name, number=int(number), label=_Field.LABEL_OPTIONAL)
        if kind.startswith("map<"):
            key, value = kind[4:-1].split(",")
            kind, modifiers = name.title().replace("_", "") + "Entry", ["repeated"]
            entry = message.nested_type.add(name=kind, options=descriptor_pb2.MessageOptions(map_entry=True))
            _describe(entry, [f"1 {key} key", f"2 {value} value"], enums)
        if kind.islower():
            field.type = getattr(_Field, f"TYPE_{kind.upper()}")
        else:
            field.type_name = f"{kind}Scope.{kind}" if kind in enums else kind
        if modifiers == ["repeated"]:
            field.label = _Field.LABEL_REPEATED
        elif modifiers == ["optional"]:
            optional.append(field)
        elif modifiers:
            group = modifiers[0].removeprefix("oneof:")
            if group not in groups:
                groups.append(group)
            field.oneof_index = groups.index(group)
    for field in optional:  # proto3 models these as groups of one, after the real groups
        field.proto3_optional, field.oneof_index = True, len(groups)
        groups.append(f"_{field.name}")
    for group in groups:
        message.oneof_decl.add(name=group)
