"""The files that describe a cluster.

ASTRA-sim 1.0's system file has `key: value` lines that say how collectives are carried out, and its
network file is JSON with a list for each property of the dimensions. In ASTRA-sim 2 the system is
JSON and the network is YAML. SimAI's `busbw.yaml` is not YAML: it has a title, then sections of
`allreduce,: 300` lines.
"""

import os
import re
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from forerun.files.errors import UserError, suggestion
from forerun.files.structured import line_of_key, parse_mapping
from forerun.files.text import read_text
from forerun.simulator.algorithms import Algorithm
from forerun.simulator.bus_costs import SECTIONS, BusBandwidths, Entry
from forerun.simulator.network import Dimension, Network, Origin, Topology
from forerun.simulator.network_costs import System
from forerun.simulator.readers.fields import (
    SMALL_FILE_CHARACTERS,
    choose,
    content_lines,
    located,
    whole_number,
)
from forerun.simulator.units import LARGEST, SMALLEST, file_bandwidth
from forerun.simulator.workload import Kind

MAX_CHUNKS = 1 << 20
_ALGORITHMS = {
    "ring": Algorithm("ring"),
    "direct": Algorithm("direct"),
    "halvingDoubling": Algorithm("halvingDoubling"),
    "doubleBinaryTree": Algorithm("doubleBinaryTree"),
    "oneRing": Algorithm("ring", flat=True),
    "oneDirect": Algorithm("direct", flat=True),
    "oneHalvingDoubling": Algorithm("halvingDoubling", flat=True),
}
_IMPLEMENTATIONS: dict[str, Kind] = {
    "all-reduce-implementation": "all_reduce",
    "all-gather-implementation": "all_gather",
    "reduce-scatter-implementation": "reduce_scatter",
    "all-to-all-implementation": "all_to_all",
}
_REQUIRED = (
    "scheduling-policy",
    "preferred-dataset-splits",
    *_IMPLEMENTATIONS,
    "collective-optimization",
)
_ONLY_THE_DEFAULT = {
    "intra-dimension-scheduling": ("FIFO",),
    "inter-dimension-scheduling": ("baseline", "ascending"),
    "model-shared-bus": ("0",),
}
# None of these changes a time upstream while the bus is not modelled.
_IGNORED = ("boost-mode", "seprate-log", "local-reduction-delay", "L", "o", "g", "G")
_OPTIONAL = ("endpoint-delay", "active-chunks-per-dimension", *_ONLY_THE_DEFAULT, *_IGNORED)
_KEYS = {key: key for key in (*_REQUIRED, *_OPTIONAL)}
_NEWER_RATES = ("local-mem-bw", "peak-perf")
_NEWER_SWITCHES = ("roofline-enabled", "replay-only")
_NEWER_OUTPUTS = ("trace-enabled", "track-local-mem", "local-mem-trace-filename")
_NEWER_KEYS = _KEYS | {key: key for key in (*_NEWER_RATES, *_NEWER_SWITCHES, *_NEWER_OUTPUTS)}
_NEWER_FIELDS = {
    "topology": "topology",
    "npus_count": "units",
    "bandwidth": "bytes_per_ns",
    "latency": "latency_ns",
}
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


def read_system(path: str | os.PathLike[str]) -> System:
    path = Path(path)
    return parse_system(read_text(path, limit=SMALL_FILE_CHARACTERS), path)


def parse_system(text: str, path: Path) -> System:
    if re.search(r"(?m)^[ \t]*\{", text):
        return _parse_newer_system(text, path)
    fields: dict[str, Any] = {}
    algorithms: dict[Kind, list[Algorithm]] = {}
    lines: dict[str, int] = {}
    for number, line in content_lines(text):
        key, colon, value = map(str.strip, line.partition(":"))
        if not colon and not lines and line.split()[0] not in _KEYS:  # a title
            continue
        with located(path, number):
            if not colon:
                raise UserError(f"expected `key: value`, got {reprlib.repr(line)}")
            key = choose(key, "key", _KEYS)
            if key in lines:
                raise UserError(f"{key} was already given on line {lines[key]}")
            lines[key] = number
            if key in _IMPLEMENTATIONS:
                algorithms[_IMPLEMENTATIONS[key]] = _parse_algorithms(value.split("_"))
            else:
                fields |= _parse_setting(key, value)
    if missing := [key for key in _REQUIRED if key not in lines]:
        raise UserError(f"has no {', '.join(missing)}", path)
    origins = {kind: Origin(path, lines[key]) for key, kind in _IMPLEMENTATIONS.items()}
    return System(algorithms, origins=origins, **fields)


def _parse_newer_system(text: str, path: Path) -> System:
    """Parse ASTRA-sim 2's JSON, which need not name an algorithm for every collective."""
    fields: dict[str, Any] = {}
    algorithms: dict[Kind, list[Algorithm]] = {}
    origins: dict[Kind, Origin] = {}
    numbers: dict[str, float] = {}
    given = set()
    for name, value in parse_mapping(text, "json", path).items():
        line = line_of_key(text, name)
        with located(path, line):
            if "custom" in name or name.endswith("-chakra"):
                raise UserError(f"{name[:100]}: custom collectives are not simulated")
            key = choose(name, "key", _NEWER_KEYS)
            if key in given:
                raise UserError(f"{key} is given twice")
            given.add(key)
            if key in _IMPLEMENTATIONS:
                algorithms[_IMPLEMENTATIONS[key]] = _parse_algorithms(_list(value, key))
                origins[_IMPLEMENTATIONS[key]] = Origin(path, line)
            elif key in _NEWER_RATES:
                numbers[key] = _number(value, key, SMALLEST, LARGEST)
            elif key in _NEWER_SWITCHES:
                numbers[key] = value if isinstance(value, bool) else _number(value, key, 0, 1)
            else:
                fields |= _parse_setting(key, str(value))
    roofline = numbers.get("roofline-enabled")
    needed = ["preferred-dataset-splits", *_NEWER_RATES[: 2 if roofline else 1]]
    if missing := [key for key in needed if key not in given]:
        raise UserError(f"has no {', '.join(missing)}", path)
    return System(
        algorithms,
        origins=origins,
        version=2,
        memory_bytes_per_ns=numbers["local-mem-bw"],  # Here a GB is 10^9 bytes.
        roofline_flops_per_ns=1000 * numbers["peak-perf"] if roofline else None,
        replay_only=bool(numbers.get("replay-only")),
        **fields,
    )


def _parse_setting(key: str, value: str) -> dict[str, Any]:
    match key:
        case "scheduling-policy":
            return {"priority": choose(value, key, {"LIFO": "LIFO", "FIFO": "FIFO"})}
        case "endpoint-delay":
            return {"endpoint_ns": whole_number(value, key)}
        case "preferred-dataset-splits":
            return {"chunks": whole_number(value, key, 1, MAX_CHUNKS)}
        case "active-chunks-per-dimension":
            return {"active_chunks": whole_number(value, key, 1)}
        case "collective-optimization":
            choices = {"baseline": False, "localBWAware": True}
            return {"hierarchical_all_reduce": choose(value, key, choices)}
    if key in _ONLY_THE_DEFAULT and value.lower() not in map(str.lower, _ONLY_THE_DEFAULT[key]):
        only = _ONLY_THE_DEFAULT[key][0]
        raise UserError(f"{key} {reprlib.repr(value)} is not simulated; only {only} is")
    return {}


def _parse_algorithms(words: Sequence[object]) -> list[Algorithm]:
    algorithms = []
    for word in map(str, words):
        name, window = re.split(r"(?=\d)|$", word, maxsplit=1)
        algorithm = choose(name, "algorithm", _ALGORITHMS)
        if window and algorithm.name != "direct":
            raise UserError(f"only direct takes a window, not {name}")
        if window:
            algorithm = algorithm._replace(window=whole_number(window, "a window", 1))
        algorithms.append(algorithm)
    if len(algorithms) > 1 and any(algorithm.flat for algorithm in algorithms):
        raise UserError("oneRing, oneDirect and oneHalvingDoubling span every rank, so stand alone")
    return algorithms


def read_network(path: str | os.PathLike[str]) -> Network:
    path = Path(path)
    return parse_network(read_text(path, limit=SMALL_FILE_CHARACTERS), path)


def parse_network(text: str, path: Path) -> Network:
    is_newer = path.suffix.lower() in (".yml", ".yaml") or "npus_count" in text.lower()
    if is_newer and "units-count" not in text:
        return _parse_newer_network(text, path)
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


def _parse_newer_network(text: str, path: Path) -> Network:
    """Parse ASTRA-sim 2's YAML."""
    columns: dict[str, list[Any]] = {}
    for name, value in parse_mapping(text, "yaml", path).items():
        with located(path, line_of_key(text, str(name))):
            key = choose(str(name), "key", {key: key for key in _NEWER_FIELDS})
            if key in columns:
                raise UserError(f"{key} is given twice")
            items = _list(value, key)
            for other, column in columns.items():
                if len(column) != len(items):
                    raise UserError(f"{key} has {len(items)} entries, and {other} {len(column)}")
            columns[key] = [_value(key, _yaml_number(item)) for item in items]
    if missing := [key for key in _NEWER_FIELDS if key not in columns]:
        raise UserError(f"has no {', '.join(missing)}", path)
    fields = [_NEWER_FIELDS[key] for key in columns]
    rows = zip(*columns.values(), strict=True)
    return Network([Dimension(**dict(zip(fields, row, strict=True)), version=2) for row in rows])


def _yaml_number(item: object) -> object:
    """PyYAML takes `1e3` for a word, and upstream's parser for a number."""
    is_number = isinstance(item, str) and re.fullmatch(r"\d{1,20}(\.\d*)?[eE][-+]?\d+", item)
    return float(str(item)) if is_number else item


def _list(value: object, key: str, count: int | None = None) -> list[object]:
    if not isinstance(value, list):
        raise UserError(f"{key} must be a list with an entry for each dimension")
    if count is None and not 1 <= len(value) <= MAX_DIMENSIONS:
        raise UserError(f"{key} must list 1 to {MAX_DIMENSIONS} dimensions, not {len(value):,}")
    if count is not None and len(value) != count:
        raise UserError(f"{key} has {len(value)} entries, but dimensions-count is {count}")
    return value


def _value(key: str, item: object) -> Any:
    if key in ("topologies-per-dim", "topology"):
        return choose(str(item).strip(), "topology", _TOPOLOGIES)
    if key.endswith("count"):
        return int(_number(item, key, 1, 2**31, whole=True))
    number = _number(item, key, SMALLEST if key.endswith("bandwidth") else 0, LARGEST)
    return file_bandwidth(number) if key in ("link-bandwidth", "bandwidth") else number


def _number(item: object, key: str, least: float, most: float, *, whole: bool = False) -> float:
    if isinstance(item, bool) or not isinstance(item, int | float) or (whole and item % 1):
        kind = "whole numbers" if whole else "numbers"
        raise UserError(f"{key} takes {kind}, not {reprlib.repr(item)}")
    if not least <= item <= most:
        bound = f"at most {most:,.0f}" if item > most else "above 0" if least else "0 or more"
        raise UserError(f"{key} must be {bound}, not {reprlib.repr(item)}")
    return item


def read_busbw(path: str | os.PathLike[str]) -> BusBandwidths:
    path = Path(path)
    return parse_busbw(read_text(path, limit=SMALL_FILE_CHARACTERS), path)


def parse_busbw(text: str, path: Path) -> BusBandwidths:
    bytes_per_ns: dict[Entry, float] = {}
    lines: dict[Entry, int] = {}
    section = None
    for position, (number, line) in enumerate(content_lines(text)):
        key, colon, value = map(str.strip, line.partition(":"))
        key, value = key.partition(",")[0].strip(" \"'"), value.strip("\"'")
        if key.upper() in SECTIONS and not value:
            section = key.upper()
            continue
        if section is None and (position == 0 or not colon):  # the title
            continue
        with located(path, number):
            if not colon:
                raise UserError(f"expected `name: bandwidth`, got {reprlib.repr(line)}")
            if section is None:
                raise UserError("an entry must follow one of TP:, DP:, EP: and PP:")
            key = choose(key, f"{section} entry", {name: name for name in SECTIONS[section]})
            if (section, key) in lines:
                raise UserError(f"{section} {key} was already given on line {lines[section, key]}")
            lines[section, key] = number
            if value.lower() not in ("null", "~", ""):
                bytes_per_ns[section, key] = file_bandwidth(_bus_bandwidth(value))
    if not lines:
        raise UserError("has no bandwidths under TP:, DP:, EP: or PP:", path)
    return BusBandwidths(bytes_per_ns, path, lines)


def _bus_bandwidth(value: str) -> float:
    try:
        if SMALLEST <= float(value) <= LARGEST:
            return float(value)
    except ValueError:
        pass
    raise UserError(f"a bandwidth is a number of GB/s above 0, or null, not {reprlib.repr(value)}")
