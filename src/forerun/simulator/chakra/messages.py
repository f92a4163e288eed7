"""Chakra's protobuf messages. A file is its metadata and then its nodes, each after its length."""

import reprlib
from collections.abc import Iterator
from typing import Any

from forerun.files.errors import UserError
from forerun.formats.protobuf import Field, message_classes

MAX_MESSAGE_BYTES = 1 << 24
INVALID, METADATA, MEMORY_LOAD, MEMORY_STORE, COMPUTE, SEND, RECEIVE, COLLECTIVE = range(8)
COLLECTIVE_TYPES = (
    "all_reduce",
    "reduce",
    "all_gather",
    "gather",
    "scatter",
    "broadcast",
    "all_to_all",
    "reduce_scatter",
    "reduce_scatter_block",
    "barrier",
)
"""These are the values of the attribute `comm_type`, from 0."""

_NUMBERS = ("double", "float", "int32", "int64", "uint32", "uint64", "sint32", "sint64")
_SCALARS = (*_NUMBERS, "fixed32", "fixed64", "sfixed32", "sfixed64", "bool", "string")
_CLASSES = message_classes(
    {
        "Metadata": [Field(1, "version", "bytes"), Field(2, "attr", "bytes", repeated=True)],
        "Node": [
            Field(1, "id", "uint64"),
            Field(2, "name", "bytes"),
            Field(3, "type", "int32"),
            Field(4, "ctrl_deps", "uint64", repeated=True),
            Field(5, "data_deps", "uint64", repeated=True),
            Field(7, "duration_micros", "uint64"),
            Field(8, "inputs", "Tensors"),
            # Nodes repeat a few attributes, so these stay bytes and are each decoded once.
            Field(10, "attr", "bytes", repeated=True),
        ],
        "Tensors": [Field(1, "values", "bytes")],
        "Attribute": [
            Field(1, "name", "string"),
            *(
                Field(3 + 2 * index, f"{scalar}_val", scalar, in_oneof=True)
                for index, scalar in enumerate(_SCALARS)
            ),
            Field(28, "bool_list", "BoolList", in_oneof=True),
        ],
        "BoolList": [Field(1, "values", "bool", repeated=True)],
    }
)
Metadata, Node, _Attribute = (_CLASSES[name] for name in ("Metadata", "Node", "Attribute"))


def frames(data: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each message starts and ends."""
    at, size = 0, len(data)
    while at < size:
        start, length, shift = at, data[at], 7
        at += 1
        while length >> shift and at < size and shift < 35:  # The top bit announces another byte.
            length += (data[at] - 1) << shift
            at, shift = at + 1, shift + 7
        if length >> shift or length > size - at:
            raise UserError(f"is cut off or damaged: the message at byte {start:,} does not end")
        if length > MAX_MESSAGE_BYTES:
            raise UserError(
                f"the message at byte {start:,} is past the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
            )
        yield at, at + length
        at += length


def framed(message: Any) -> bytes:
    payload: bytes = message.SerializeToString()
    length, head = len(payload), bytearray()
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes((*head, length)) + payload


def decode_attribute(encoded: bytes) -> tuple[str, object]:
    """Return its name and value. A kind of value that no rule uses comes back as None."""
    attribute = _Attribute.FromString(encoded)
    field = attribute.WhichOneof("kind")
    value = getattr(attribute, field) if field else None
    return attribute.name, tuple(value.values) if value and field == "bool_list" else value


def encode_attributes(**values: bool | int | str) -> list[bytes]:
    """Encode attributes with the types that Chakra's own tools give them."""
    encoded = []
    for name, value in values.items():
        field = "string_val" if isinstance(value, str) else "int64_val"
        if isinstance(value, bool):
            field = "bool_val"
        elif name in ("comm_src", "comm_dst", "comm_tag"):
            field = "int32_val"
        try:
            encoded.append(_Attribute(name=name, **{field: value}).SerializeToString())
        except ValueError:
            raise UserError(f"a {name} of {reprlib.repr(value)} does not fit in a trace") from None
    return encoded
