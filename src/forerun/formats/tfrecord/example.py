"""The `tf.train.Example` protobuf, decoded and encoded a batch at a time.

Nearly every writer packs its numbers, and numpy unpacks a whole batch of those at once. Anything
else, and every fault, goes to protobuf a record at a time. In writing, numpy packs a feature for
all records at once, and the header before it depends only on its size, so it is looked up.

A varint has seven bits to a byte, lowest first, with the top bit set where another byte follows.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from forerun.formats.protobuf import Field, message_classes
from forerun.formats.tfrecord.framing import PAYLOAD, BadRecord, frame, read_records

Values = list[int] | list[float] | list[bytes]

# An entry's value is really a Feature. Left as bytes, a batch of them can be decoded at once.
_MESSAGES = message_classes(
    {
        "Example": [Field(1, "features", "Features")],
        "Features": [Field(1, "entries", "Entry", repeated=True)],
        "Entry": [Field(1, "name", "string"), Field(2, "feature", "bytes")],
        "Feature": [
            Field(1, "bytes", "BytesList", in_oneof=True),
            Field(2, "float32", "FloatList", in_oneof=True),
            Field(3, "int64", "Int64List", in_oneof=True),
        ],
        "BytesList": [Field(1, "values", "bytes", repeated=True)],
        "FloatList": [Field(1, "values", "float", repeated=True)],
        "Int64List": [Field(1, "values", "int64", repeated=True)],
    }
)

FLOAT_LIST_FIELD, INT64_LIST_FIELD = 2, 3

_LONGEST_VARINT = 10

Kind = Literal["int64", "float32"]

_HEADER_VARINTS = 4  # The list has a tag and a size, and so have its packed values.

_VALUES_PER_BLOCK = 1 << 17  # This keeps the working arrays in the processor's cache.


def read_examples(path: Path) -> Iterator[dict[str, Values]]:
    """Yield a file's examples in order, each with its features sorted by name."""
    for number, record in enumerate(read_records(path)):
        try:
            features = sorted(split_features(record).items())
            example = {name: parse_feature(feature)[1] for name, feature in features}
        except BadRecord as error:
            raise error.at(path, number) from None
        yield example


def split_features(record: bytes, row: int = 0) -> dict[str, bytes]:
    """Split a framed record into its features by name, each still encoded."""
    entries = _parse("Example", record[PAYLOAD], row).features.entries
    return {entry.name: entry.feature for entry in entries}


def parse_feature(feature: bytes, row: int = 0) -> tuple[str | None, Values]:
    """Return the type (`int64`, `float32`, `bytes`, or None if it is unset) and the values."""
    message = _parse("Feature", feature, row)
    kind = message.WhichOneof("kind")
    return kind, getattr(message, kind).values[:] if kind else []


def _parse(message_name: str, data: bytes, row: int) -> Any:
    try:
        return _MESSAGES[message_name].FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise BadRecord("is not a tf.train.Example", row) from None


def decode_column(
    examples: Sequence[Mapping[str, bytes]], name: str, kind: Kind, width: int
) -> NDArray[Any]:
    """Decode the feature `name` as `[examples, width]`."""
    try:
        features = [example[name] for example in examples]
    except KeyError:
        row = next(row for row, example in enumerate(examples) if name not in example)
        raise BadRecord(f"has no feature {name}", row) from None
    unpack = _unpack_integers if kind == "int64" else _unpack_floats
    if features and (column := unpack(features, width)) is not None:
        return column
    column = np.empty((len(features), width), kind)
    for row, feature in enumerate(features):
        found, values = parse_feature(feature, row)
        if found not in (kind, None):
            raise BadRecord(f"has {name} of type {found}, where {kind} is needed", row)
        if len(values) != width:
            cause = (
                f"has {len(values)} values in {name}, where {width} are expected; "
                "all records must have the shape of the first"
            )
            raise BadRecord(cause, row)
        column[row] = values
    return column


def _unpack_floats(features: list[bytes], width: int) -> NDArray[np.float32] | None:
    packed = _equal_sized(features, FLOAT_LIST_FIELD, 4 * width)
    return None if packed is None else packed.copy().view("<f4")


def _unpack_integers(features: list[bytes], width: int) -> NDArray[np.int64] | None:
    packed = _equal_sized(features, INT64_LIST_FIELD, width)
    if packed is not None and packed.max(initial=0) < 0x80:
        return packed.astype(np.int64)

    # Tags and sizes are varints too, so the batch is one run of them.
    data = np.frombuffer(b"".join(features), np.uint8)
    last_bytes = np.flatnonzero(data < 0x80)
    shape = (len(features), _HEADER_VARINTS + width)
    if len(last_bytes) != shape[0] * shape[1]:
        return None
    if (values := unpack_varints(data, last_bytes)) is None:
        return None
    values, ends = values.reshape(shape), last_bytes.reshape(shape) + 1
    feature_ends = np.cumsum([len(feature) for feature in features])
    is_packed = (
        (ends[:, -1] == feature_ends)
        & (values[:, 0] == field_tag(INT64_LIST_FIELD))
        & (values[:, 1] == feature_ends - ends[:, 1])
        & (values[:, 2] == field_tag(1))
        & (values[:, 3] == feature_ends - ends[:, 3])
    )
    return values[:, _HEADER_VARINTS:].copy() if is_packed.all() else None


def _equal_sized(features: list[bytes], list_field: int, size: int) -> NDArray[np.uint8] | None:
    """Return the packed values as `[features, size]` bytes, if each feature holds just that."""
    header = feature_header(list_field, size)
    if set(map(len, features)) != {len(header) + size}:
        return None
    rows = np.frombuffer(b"".join(features), np.uint8).reshape(len(features), -1)
    if rows[:, : len(header)].tobytes() != header * len(features):
        return None
    return rows[:, len(header) :]


def unpack_varints(
    data: NDArray[np.uint8], last_bytes: NDArray[np.intp]
) -> NDArray[np.int64] | None:
    """Decode the varints that end at `last_bytes`, or return None if one is too long.

    They are decoded backwards, so that each round visits only those with more bytes.
    """
    sizes = np.diff(last_bytes, prepend=-1)
    if sizes.max() > _LONGEST_VARINT:
        return None
    values = data[last_bytes].astype(np.int64)
    longer, back = np.flatnonzero(sizes > 1), 1
    while len(longer):
        values[longer] = values[longer] << 7 | data[last_bytes[longer] - back] & 0x7F
        back += 1
        longer = longer[sizes[longer] > back]
    return values


def encode_records(features: Mapping[str, NDArray[Any]]) -> list[bytes]:
    """Encode each row as a framed `Example`. Integers and booleans become int64, floats float32."""
    shapes = {name: values.shape for name, values in features.items()}
    if {len(shape) for shape in shapes.values()} != {2} or len({s[0] for s in shapes.values()}) > 1:
        raise ValueError(f"features must be 2-D with the same number of rows, not {shapes}")
    rows = len(next(iter(features.values())))
    step = 1 + _VALUES_PER_BLOCK // (1 + sum(shape[1] for shape in shapes.values()))
    records = []
    for start in range(0, rows, step):
        columns: list[list[bytes]] = []
        for name, values in features.items():
            columns += _headers_and_values(name, values[start : start + step])
        for entries in map(b"".join, zip(*columns, strict=True)):
            records.append(frame(field_header(1, len(entries)) + entries))
    return records


def _headers_and_values(name: str, values: NDArray[Any]) -> tuple[list[bytes], list[bytes]]:
    """Return the two pieces of each row's entry for one feature."""
    if values.dtype.kind == "f":
        list_field = FLOAT_LIST_FIELD
        data, sizes = values.astype("<f4").tobytes(), [4 * values.shape[1]] * len(values)
    else:
        list_field = INT64_LIST_FIELD
        data, sizes = pack_varints(values.astype(np.int64, casting="safe", copy=False))
    headers = {size: _entry_header(name, list_field, size) for size in set(sizes)}
    bounds = pairwise(accumulate(sizes, initial=0))
    return [headers[size] for size in sizes], [data[start:end] for start, end in bounds]


def pack_varints(values: NDArray[np.int64]) -> tuple[bytes, list[int]]:
    """Encode a matrix's rows back to back, and return the size of each too."""
    rows, width = values.shape
    largest = int(values.view(np.uint64).max(initial=0))
    rest = values.astype(np.min_scalar_type(largest))
    if largest < 0x80:
        return rest.tobytes(), [width] * rows

    # Give every value the room of the longest, then drop the bytes that are not in use.
    groups = -(-largest.bit_length() // 7)
    data = np.empty((rows, width, groups), np.uint8)
    used = np.empty(data.shape, bool)
    present = np.ones(values.shape, bool)
    for group in range(groups):
        continued = rest > 0x7F
        data[..., group] = rest.astype(np.uint8) | continued * np.uint8(0x80)
        used[..., group] = present
        rest, present = rest >> 7, continued
    return data.compress(used.ravel()).tobytes(), used.sum(axis=(1, 2), dtype=np.int32).tolist()


def field_tag(number: int) -> int:
    """Return the byte that opens a length-delimited field."""
    return number << 3 | 2


@functools.lru_cache(maxsize=4096)
def field_header(number: int, size: int) -> bytes:
    header = [field_tag(number)]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def feature_header(list_field: int, size: int) -> bytes:
    """Return what comes before `size` bytes of packed values in a `Feature`."""
    inner = field_header(1, size)
    return field_header(list_field, len(inner) + size) + inner


@functools.lru_cache(maxsize=4096)
def _entry_header(name: str, list_field: int, size: int) -> bytes:
    key, feature = name.encode(), feature_header(list_field, size)
    entry = field_header(1, len(key)) + key + field_header(2, len(feature) + size) + feature
    return field_header(1, len(entry) + size) + entry
