"""Reads a trace's files into graphs that are known to be whole and free of cycles."""

import hashlib
import json
import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from google.protobuf.message import DecodeError

from forerun.files.compression import open_decompressed
from forerun.files.errors import UserError
from forerun.files.structured import read_json
from forerun.simulator.chakra import messages
from forerun.simulator.chakra.files import groups_file, prefix_of, rank_file, rank_files
from forerun.simulator.engine import paused_collector
from forerun.simulator.readers.fields import located

MAX_FILE_BYTES = 1 << 29
MAX_FILES = 1 << 16
MAX_NODES = 5_000_000  # Files with the same bytes count once, here and below.
MAX_DEPENDENCIES = 4 * MAX_NODES
MAX_ATTRIBUTES = 256
MAX_GROUPS_CHARACTERS = 1 << 24
_USED_ATTRIBUTES = frozenset(
    (
        *("is_cpu_op", "num_ops", "tensor_size", "involved_dim", "pg_name"),
        *("comm_type", "comm_size", "comm_src", "comm_dst", "comm_tag"),
    )
)

ProcessGroups = dict[str, tuple[int, ...]]
"""Each group's ranks, by its name. An empty list stands for every rank."""


class Operation(NamedTuple):
    """What a node does. Many nodes share one."""

    kind: Literal["nothing", "host", "compute", "memory", "collective", "send", "receive"]
    size_bytes: int = 0  # For compute, this is the memory traffic.
    flops: int | None = None
    collective: str = ""
    group: str = ""  # The default group, of every rank, has no name.
    dimensions: tuple[bool, ...] | None = None
    source: int | None = None
    target: int | None = None
    tag: int = 0


class Node(NamedTuple):
    id: int
    name: str
    operation: Operation
    micros: int

    def __str__(self) -> str:
        return f"node {self.id} ({reprlib.repr(self.name)})" if self.name else f"node {self.id}"


class Graph(NamedTuple):
    """One file's nodes in the order of their ids. The edges refer to positions in that order."""

    nodes: Sequence[Node]
    children: Sequence[Sequence[int]]
    parent_counts: Sequence[int]
    groups: ProcessGroups
    dropped_control_edges: int = 0


class Trace(NamedTuple):
    paths: Sequence[Path]
    graphs: Sequence[Graph]  # Ranks whose files are the same share one.
    groups: ProcessGroups
    stands_for_all: bool = False  # A lone file that was named is run on every rank.


def read_trace(path: str | os.PathLike[str], groups: str | os.PathLike[str] | None = None) -> Trace:
    """Read the trace with this prefix, file or folder, and the process groups that it uses."""
    path = Path(path)
    prefix = prefix_of(path)
    files = rank_files(prefix)
    is_lone = path.is_file() and (len(files) == 1 or path not in files.values())
    if is_lone:
        files = {0: path}
    if len(files) > MAX_FILES:
        raise UserError(f"has {len(files):,} ranks, and the limit is {MAX_FILES:,}", prefix)
    for rank in range(max(1, len(files))):
        if rank not in files:
            cause = "no such file; a trace has one for every rank from 0"
            raise UserError(cause, rank_file(prefix, rank))
    if groups is None and groups_file(prefix).is_file():
        groups = groups_file(prefix)
    listed = read_groups(Path(groups)) if groups else {}
    paths = [files[rank] for rank in range(len(files))]
    reader = _GraphReader()
    with paused_collector():
        return Trace(paths, [reader.read(each) for each in paths], listed, is_lone)


def read_groups(path: Path) -> ProcessGroups:
    """Read ASTRA-sim 2's JSON of process groups, such as `{"1": [0, 1], "2": [2, 3]}`."""
    content = read_json(path, limit=MAX_GROUPS_CHARACTERS)
    with located(path, None):
        return {name: _members(name, ranks) for name, ranks in content.items()}


def _members(name: str, ranks: object) -> tuple[int, ...]:
    if not isinstance(ranks, list) or any(type(rank) is not int or rank < 0 for rank in ranks):
        raise UserError(f"group {reprlib.repr(name)} must be a list of ranks, such as [0, 1]")
    if len(set(ranks)) < len(ranks):
        raise UserError(f"group {reprlib.repr(name)} lists a rank twice")
    return tuple(ranks)


class _GraphReader:
    """Decodes each distinct file, attribute and operation once, and keeps count for the limits."""

    def __init__(self) -> None:
        self._graphs: dict[bytes, Graph] = {}
        self._nodes_left, self._dependencies_left = MAX_NODES, MAX_DEPENDENCIES
        self._attribute = cache(messages.decode_attribute)
        self._name = cache(lambda encoded: encoded.decode(errors="replace"))
        self._operations: dict[tuple[Any, ...], Operation] = {}

    def read(self, path: Path) -> Graph:
        data = _read_bytes(path)
        digest = hashlib.sha256(data).digest()
        if digest not in self._graphs:
            with located(path, None):
                self._graphs[digest] = self._parse(data)
        return self._graphs[digest]

    def _parse(self, data: bytes) -> Graph:
        if not data:
            raise UserError("is empty")
        if data[:1] in b"{[" and data[1:200].lstrip()[:1] in (b'"', b"{") and b'":' in data[:200]:
            raise UserError("is JSON; Chakra's converter makes a protobuf trace of it")
        # Counting first refuses a file that is too large, or cut off, before any slow work.
        count = sum(1 for _ in islice(messages.frames(data), self._nodes_left + 2)) - 1
        self._nodes_left -= count
        if self._nodes_left < 0:
            raise UserError(f"takes the trace past the limit of {MAX_NODES:,} nodes")
        if not count:
            raise UserError("has no nodes")

        frames = messages.frames(data)
        start, end = next(frames)
        rows = []
        groups: ProcessGroups = {}
        try:
            metadata = dict(
                map(self._attribute, messages.Metadata.FromString(data[start:end]).attr)
            )
            for start, end in frames:
                message = messages.Node.FromString(data[start:end])
                rows.append(self._row(message))
                if message.type == messages.METADATA:
                    groups |= _recorded_groups(message.inputs.values)
        except DecodeError:
            cause = f"is damaged, or no Chakra trace: the message at byte {start:,} cannot be read"
            raise UserError(cause) from None

        rows.sort(key=lambda row: row[0].id)
        nodes = [node for node, _, _ in rows]
        try:
            return Graph(
                nodes, *_edges(nodes, (data + control for _, data, control in rows)), groups
            )
        except UserError:
            if "pid" not in metadata:
                raise
        # In a trace recorded from PyTorch, control edges are the call stack and not an order.
        dropped = sum(len(control) for _, _, control in rows)
        return Graph(nodes, *_edges(nodes, (data for _, data, _ in rows)), groups, dropped)

    def _row(self, message: Any) -> tuple[Node, list[int], list[int]]:
        """Return a node with the ids of its data and control dependencies."""
        data, control, attributes = message.data_deps, message.ctrl_deps, message.attr
        self._dependencies_left -= len(data) + len(control)
        if self._dependencies_left < 0:
            raise UserError(f"takes the trace past the limit of {MAX_DEPENDENCIES:,} dependencies")
        if len(attributes) > MAX_ATTRIBUTES:
            raise UserError(f"node {message.id} is past the limit of {MAX_ATTRIBUTES} attributes")
        key = (message.type, *attributes[:])
        if (operation := self._operations.get(key)) is None:
            used = {
                name: value
                for name, value in map(self._attribute, attributes)
                if name in _USED_ATTRIBUTES
            }
            try:
                operation = self._operations[key] = _operation(message.type, used)
            except UserError as error:
                raise UserError(f"node {message.id} {error.cause}") from None
        node = Node(message.id, self._name(message.name), operation, message.duration_micros)
        return node, data[:], control[:]


def _read_bytes(path: Path) -> bytes:
    too_large = UserError(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB", path)
    if not path.is_file():
        raise UserError("is not a file", path)
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    pieces, size = [], 0
    with open_decompressed(path) as (stream, _):
        while piece := stream.read(1 << 20):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_FILE_BYTES:
                raise too_large
    return b"".join(pieces)


def _operation(node_type: int, attributes: Mapping[str, object]) -> Operation:
    def number(name: str) -> int:
        if name not in attributes:
            raise UserError(f"has no {name}")
        value = attributes[name]
        if not isinstance(value, int | float) or value % 1 or value < 0:
            raise UserError(
                f"has a {name} of {reprlib.repr(value)}, and needs a whole number from 0"
            )
        return int(value)

    def optional(name: str) -> int | None:
        return number(name) if name in attributes else None

    if not messages.INVALID <= node_type <= messages.COLLECTIVE:
        raise UserError(f"has the unknown type {node_type}")
    if node_type in (messages.INVALID, messages.METADATA):
        return Operation("nothing")
    if optional("is_cpu_op"):  # This includes the host's call of a collective's kernel.
        return Operation("host")
    if node_type == messages.COMPUTE:
        return Operation("compute", optional("tensor_size") or 0, optional("num_ops"))
    if node_type in (messages.MEMORY_LOAD, messages.MEMORY_STORE):
        return Operation("memory")
    if node_type != messages.COLLECTIVE:
        is_send = node_type == messages.SEND
        return Operation(
            "send" if is_send else "receive",
            number("comm_size"),
            source=(optional if is_send else number)("comm_src"),
            target=(number if is_send else optional)("comm_dst"),
            tag=optional("comm_tag") or 0,
        )

    if number("comm_type") >= len(messages.COLLECTIVE_TYPES):
        raise UserError(f"has the unknown comm_type {number('comm_type')}")
    collective = messages.COLLECTIVE_TYPES[number("comm_type")]
    dimensions, group = attributes.get("involved_dim"), attributes.get("pg_name", "")
    if not (isinstance(dimensions, tuple) or "involved_dim" not in attributes):
        raise UserError("has an involved_dim that is no list of booleans")
    if not isinstance(group, str | int):
        raise UserError("has a pg_name that is no string")
    return Operation(
        "collective",
        0 if collective == "barrier" else number("comm_size"),
        collective=collective,
        group="" if str(group) == "0" else str(group),
        dimensions=dimensions if isinstance(dimensions, tuple) else None,
    )


def _recorded_groups(inputs: bytes) -> ProcessGroups:
    """PyTorch records its process groups as JSON, which is quoted inside a list of one."""
    if b"pg_name" not in inputs:
        return {}
    try:
        listed = [(str(each["pg_name"]), each["ranks"]) for each in json.loads(inputs[2:-2])]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UserError("has a metadata node whose process groups cannot be read") from None
    return {name: _members(name, ranks) for name, ranks in listed}


def _edges(
    nodes: Sequence[Node], parent_ids: Iterable[Sequence[int]]
) -> tuple[list[list[int]], list[int]]:
    """Return each node's children and its number of parents."""
    positions = {node.id: position for position, node in enumerate(nodes)}
    if len(positions) < len(nodes):
        twice = next(node for at, node in enumerate(nodes) if positions[node.id] != at)
        raise UserError(f"two nodes have the id {twice.id}")
    children: list[list[int]] = [[] for _ in nodes]
    counts = []
    is_ordered = True
    for position, ids in enumerate(parent_ids):
        counts.append(len(ids))
        for parent_id in ids:
            if (parent := positions.get(parent_id)) is None:
                raise UserError(f"{nodes[position]} depends on node {parent_id}, which is missing")
            children[parent].append(position)
            if parent >= position:
                is_ordered = False
    if not is_ordered:
        _refuse_cycle(nodes, children, counts.copy())
    return children, counts


def _refuse_cycle(nodes: Sequence[Node], children: list[list[int]], waiting: list[int]) -> None:
    free = [position for position, count in enumerate(waiting) if not count]
    for position in free:
        for child in children[position]:
            waiting[child] -= 1
            if not waiting[child]:
                free.append(child)
    if len(free) == len(nodes):
        return
    # Every node that is left has a parent that is left, so following parents must come round.
    parent_of = {child: at for at, count in enumerate(waiting) if count for child in children[at]}
    order: dict[int, int] = {}
    position = next(iter(parent_of))
    while position not in order:
        order[position] = len(order)
        position = parent_of[position]
    cycle = list(order)[order[position] :]
    shown = " → ".join(str(nodes[each].id) for each in cycle[:8]) + " → …" * (len(cycle) > 8)
    raise UserError(
        f"has a cycle: {nodes[position]} depends on itself ({shown} → {nodes[position].id})"
    )
