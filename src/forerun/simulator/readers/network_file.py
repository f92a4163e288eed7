"""ASTRA-sim 1.0's network files: JSON, with a list for each property of the dimensions."""

import os
import reprlib
from pathlib import Path
from typing import Any, get_args

from forerun.files.errors import UserError, suggestion
from forerun.files.structured import line_of_key, parse_mapping
from forerun.files.text import read_text
from forerun.simulator.network import Dimension, Network, Origin, Topology
from forerun.simulator.readers.fields import SMALL_FILE_CHARACTERS, choose
from forerun.simulator.units import LARGEST, SMALLEST, file_bandwidth

MAX_DIMENSIONS = 32
_TOPOLOGIES: dict[str, Topology] = {name: name for name in get_args(Topology)}
_FIELDS = {
    "topologies-per-dim": "topology",
    "units-count": "units",
    "links-count": "links",
    "link-bandwidth": "bytes_per_ns",
    "link-latency": "latency_ns",
    "nic-latency": "nic_latency_ns",
    "router-latency": "router_latency_ns",
    "hbm-latency": "hbm_latency_ns",
    "hbm-bandwidth": "hbm_bytes_per_ns",
    "hbm-scale": "hbm_scale",
}


def read_network(path: str | os.PathLike[str]) -> Network:
    path = Path(path)
    return parse_network(read_text(path, limit=SMALL_FILE_CHARACTERS), path)


def parse_network(text: str, path: Path) -> Network:
    if "npus_count" in text and "units-count" not in text:
        raise UserError("is an ASTRA-sim 2 network file; forerun reads version 1.0's JSON", path)
    content = parse_mapping(text, "json", path)
    for key in ("topology-name", "dimensions-count", *_FIELDS):
        if key not in content:
            unknown = [name for name in content if name not in _FIELDS]
            typo = suggestion(key, unknown).replace("did you mean", "is it misspelt as")
            raise UserError(f'has no "{key}"{typo}', path)

    key = "topology-name"
    try:
        choose(str(content[key]), key, {"Hierarchical": None})
        key = "dimensions-count"
        count = int(_number(content[key], key, 1, MAX_DIMENSIONS, whole=True))
        columns = {}
        for key, field in _FIELDS.items():
            columns[field] = [_value(key, item) for item in _list(content[key], key, count)]
    except UserError as error:
        raise UserError(error.cause, path, line_of_key(text, key)) from None
    dimensions = [
        Dimension(**{field: column[number] for field, column in columns.items()})
        for number in range(count)
    ]
    return Network(dimensions, Origin(path, line_of_key(text, "links-count")))


def _list(value: object, key: str, count: int) -> list[object]:
    if not isinstance(value, list):
        raise UserError(f"{key} must be a list with an entry for each dimension")
    if len(value) != count:
        raise UserError(f"{key} has {len(value)} entries, but dimensions-count is {count}")
    return value


def _value(key: str, item: object) -> Any:
    if key == "topologies-per-dim":
        return choose(str(item).strip(), "topology", _TOPOLOGIES)
    if key.endswith("count"):
        return int(_number(item, key, 1, 2**31, whole=True))
    number = _number(item, key, SMALLEST if key.endswith("bandwidth") else 0, LARGEST)
    return file_bandwidth(number) if key == "link-bandwidth" else number


def _number(item: object, key: str, least: float, most: float, *, whole: bool = False) -> float:
    if isinstance(item, bool) or not isinstance(item, int | float) or (whole and item % 1):
        kind = "whole numbers" if whole else "numbers"
        raise UserError(f"{key} takes {kind}, not {reprlib.repr(item)}")
    if not least <= item <= most:
        bound = f"at most {most:,.0f}" if item > most else "above 0" if least else "0 or more"
        raise UserError(f"{key} must be {bound}, not {reprlib.repr(item)}")
    return item
