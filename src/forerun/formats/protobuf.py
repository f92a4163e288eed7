"""Protobuf messages that are declared in a few lines, with no generated code to keep current."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Description = descriptor_pb2.FieldDescriptorProto


class Field(NamedTuple):
    number: int
    name: str
    type: str  # This is a scalar type such as "int64", or the name of another message.
    repeated: bool = False
    in_oneof: bool = False  # A message has at most one such group, named "kind".


def message_classes(messages: Mapping[str, list[Field]]) -> dict[str, Any]:
    """Build the classes in a private pool, so that other libraries can load theirs beside them."""
    file = descriptor_pb2.FileDescriptorProto(name="forerun.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        if any(field.in_oneof for field in fields):
            message.oneof_decl.add(name="kind")
        message.field.extend(_describe(field, field.type in messages) for field in fields)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in messages
    }


def _describe(field: Field, is_message: bool) -> _Description:
    return _Description(
        name=field.name,
        number=field.number,
        label=_Description.LABEL_REPEATED if field.repeated else _Description.LABEL_OPTIONAL,
        type=_Description.Type.Value(f"TYPE_{'MESSAGE' if is_message else field.type.upper()}"),
        type_name=f".{field.type}" if is_message else None,
        oneof_index=0 if field.in_oneof else None,
    )
