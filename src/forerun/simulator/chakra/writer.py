"""Writes a workload as a Chakra trace, which ASTRA-sim 2 and `simulate` can run."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from forerun.files.atomic import staged_files
from forerun.files.errors import UserError
from forerun.simulator.chakra import messages
from forerun.simulator.chakra.files import files_behind, groups_file, prefix_of, rank_file
from forerun.simulator.chakra.reader import MAX_FILES
from forerun.simulator.engine import MAX_EVENTS
from forerun.simulator.workload import (
    Compute,
    Idle,
    Issue,
    RankClass,
    Receive,
    Send,
    Stage,
    Wait,
    Workload,
)

_SCHEMA_VERSION = b"0.0.4"


class _Transfer(NamedTuple):
    """A node whose attributes depend on the rank, and all the rest of it."""

    operation: Issue | Send | Receive
    fields: dict[str, object]


def write_chakra(path: Path, workload: Workload) -> None:
    """Write `PREFIX.N.et` for each rank and `PREFIX.groups.json`, where `path` is `PREFIX.et`."""
    ranks = sum(each.ranks for each in workload.classes)
    nodes = workload.passes * sum(each.ranks * len(each.program) for each in workload.classes)
    if ranks > MAX_FILES or nodes > MAX_EVENTS:
        raise UserError(
            f"would hold {ranks:,} ranks and {nodes:,} operations, and the limits are "
            f"{MAX_FILES:,} and {MAX_EVENTS:,}",
            path,
        )
    prefix = prefix_of(path)
    writer = _Writer(workload)
    with staged_files(prefix.parent, [each.name for each in files_behind(path)]) as folder:
        for rank, content in enumerate(writer.files()):
            rank_file(folder / prefix.name, rank).write_bytes(content)
        groups = {name: list(members) for members, name in writer.groups.items()}
        groups_file(folder / prefix.name).write_text(json.dumps(groups) + "\n")


class _Writer:
    """Classes take consecutive ranks, and each rank pairs with those at its place in the others."""

    def __init__(self, workload: Workload) -> None:
        self.groups: dict[tuple[int, ...], str] = {}
        self._workload = workload
        *starts, self._ranks = accumulate((each.ranks for each in workload.classes), initial=0)
        self._places = {
            each.name: range(start, start + each.ranks)
            for each, start in zip(workload.classes, starts, strict=True)
        }
        self._sizes = {
            (each.name, op.to, op.layer, op.stage): op.size_bytes
            for each in workload.classes
            for op in each.program
            if isinstance(op, Send)
        }
        self._tags: dict[tuple[int, Stage], int] = {}

    def files(self) -> Iterator[bytes]:
        metadata = messages.framed(messages.Metadata(version=_SCHEMA_VERSION))
        for rank_class in self._workload.classes:
            nodes = list(self._nodes(rank_class))
            transfers = {node.operation for node in nodes if isinstance(node, _Transfer)}
            in_order = [op for op in dict.fromkeys(rank_class.program) if op in transfers]
            for place in range(rank_class.ranks):
                attributes = {op: self._attributes(op, rank_class.name, place) for op in in_order}
                yield metadata + b"".join(
                    messages.framed(messages.Node(**node.fields, attr=attributes[node.operation]))
                    if isinstance(node, _Transfer)
                    else node
                    for node in nodes
                )

    def _nodes(self, rank_class: RankClass) -> Iterator[bytes | _Transfer]:
        """Turn the program's order and its waits into dependencies."""
        frontier: list[int] = []  # Whatever comes next has to wait for these nodes.
        outstanding: defaultdict[tuple[int, Stage], list[int]] = defaultdict(list)
        owed_ns: Counter[bool] = Counter()  # Durations are whole microseconds; the rest carries on.
        previous_transfer: list[int] = []
        number = 0
        for op in (op for _ in range(self._workload.passes) for op in rank_class.program):
            if isinstance(op, Wait):
                frontier = frontier + outstanding.pop((op.layer, op.stage), [])
                continue
            is_idle = isinstance(op, Idle)
            name = (
                "idle" if isinstance(op, Idle) else f"{self._workload.layers[op.layer]} {op.stage}"
            )
            fields: dict[str, object] = {"id": number, "name": name.encode(), "data_deps": frontier}
            if isinstance(op, Compute | Idle):
                micros = (owed_ns[is_idle] + op.ns + 500) // 1000
                owed_ns[is_idle] += op.ns - 1000 * micros
                if not micros:
                    continue
                if micros >> 64:
                    raise UserError(f"{name} takes too long to fit in a trace")
                attributes = messages.encode_attributes(is_cpu_op=is_idle)
                fields |= {"type": messages.COMPUTE, "duration_micros": micros, "attr": attributes}
                yield messages.framed(messages.Node(**fields))
                frontier = [number]
            elif isinstance(op, Receive):
                yield _Transfer(op, fields | {"type": messages.RECEIVE})
                frontier = [number]
            elif op.collective.group.size > 1 and (
                isinstance(op, Send) or op.collective.size_bytes
            ):
                # The chain makes every rank enter its collectives in the program's order.
                fields["data_deps"] = sorted({*frontier, *previous_transfer})
                fields["type"] = messages.SEND if isinstance(op, Send) else messages.COLLECTIVE
                yield _Transfer(op, fields)
                outstanding[op.layer, op.stage].append(number)
                previous_transfer = [number]
            number += 1

    def _attributes(self, op: Issue | Send | Receive, name: str, place: int) -> list[bytes]:
        rank = self._places[name][place]
        if not isinstance(op, Issue):
            source, target = (name, op.to) if isinstance(op, Send) else (op.source, name)
            return messages.encode_attributes(
                is_cpu_op=False,
                comm_size=self._sizes[source, target, op.layer, op.stage],
                comm_src=self._partner(source, name, place),
                comm_dst=self._partner(target, name, place),
                comm_tag=self._tags.setdefault((op.layer, op.stage), len(self._tags)),
            )
        kind, size_bytes, group = op.collective
        if op.partners:
            members = sorted(self._partner(each, name, place) for each in (name, *op.partners))
        else:
            first = rank - place // group.stride % group.size * group.stride
            members = list(range(first, first + group.size * group.stride, group.stride))
            if members[-1] not in self._places[name]:
                raise UserError(
                    f"the {group.name} groups do not divide the ranks of {name!r} evenly"
                )
        if kind not in messages.COLLECTIVE_TYPES:
            raise UserError(f"a trace has no collective like {kind!r}")
        values: dict[str, bool | int | str] = {
            "comm_type": messages.COLLECTIVE_TYPES.index(kind),
            "comm_size": size_bytes,
        }
        if len(members) < self._ranks:  # Upstream's names are numbers, and 0 is every rank.
            values["pg_name"] = self.groups.setdefault(tuple(members), str(len(self.groups) + 1))
        return messages.encode_attributes(is_cpu_op=False, **values)

    def _partner(self, other: str, name: str, place: int) -> int:
        if len(self._places[other]) != len(self._places[name]):
            raise UserError(f"{name!r} and {other!r} differ in size, so their ranks cannot pair up")
        return self._places[other][place]
