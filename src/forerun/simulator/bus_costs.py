"""SimAI's cost rules: a collective takes its bytes over the bus bandwidth of its group."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.costs import Chunks, Link, Phase, split
from forerun.simulator.workload import Collective

Entry = tuple[str, str]  # a section of the table, and a key in it
BUS_KEYS = ("allreduce", "allgather", "reducescatter", "alltoall")
SECTIONS = {"TP": BUS_KEYS, "DP": BUS_KEYS, "EP": BUS_KEYS, "PP": ("busbw",)}
_SECTION_OF_GROUP = {"tp": "TP", "ep": "EP", "dp_ep": "EP"}
_SMALLEST_FORWARD_BYTES = 4096


class BusBandwidths(NamedTuple):
    """SimAI's `busbw.yaml`. An entry that is `null` there is absent here."""

    bytes_per_ns: Mapping[Entry, float]
    path: Path | None = None
    lines: Mapping[Entry, int] = MappingProxyType({})

    @classmethod
    def uniform(cls, bytes_per_ns: float) -> "BusBandwidths":
        return cls({(name, key): bytes_per_ns for name, keys in SECTIONS.items() for key in keys})

    def scaled(self, factor: float) -> "BusBandwidths":
        return self._replace(
            bytes_per_ns={entry: value * factor for entry, value in self.bytes_per_ns.items()}
        )


class BusCosts(NamedTuple):
    """Each section of the table is one link. `latency_ns` is paid for each step of a ring."""

    bandwidths: BusBandwidths
    latency_ns: float = 0.0
    chunks: int = 1
    one_server: bool = False

    def route(self, collective: Collective) -> list[Chunks]:
        if collective.group.size == 1:
            return []
        link = Link(_entries(collective)[0][0])
        return [
            Chunks(copies, [Phase(link, self.time_ns(collective._replace(size_bytes=size_bytes)))])
            for copies, size_bytes in split(collective.size_bytes, self.chunks)
        ]

    def time_ns(self, collective: Collective) -> int:
        if collective.group.size == 1 or not collective.size_bytes:
            return 0
        steps = (collective.group.size - 1) * (2 if collective.kind == "all_reduce" else 1)
        wire_ns = bus_bytes(collective) / self._bytes_per_ns(collective)
        return int(wire_ns + steps * self.latency_ns)

    def _bytes_per_ns(self, collective: Collective) -> float:
        table = self.bandwidths
        entries = _entries(collective)
        if self.one_server:  # Every group then uses the links of tensor parallelism.
            entries += [("TP", key) for _, key in entries]
        for entry in entries:
            if entry in table.bytes_per_ns:
                return table.bytes_per_ns[entry]
        cause = (
            f"{' '.join(entries[0])} has no bandwidth, but the workload needs it for a "
            f"{collective.size_bytes:,}-byte {collective.kind.replace('_', '-')}; give one in GB/s"
        )
        raise UserError(cause, table.path, table.lines.get(entries[0]))


def bus_bytes(collective: Collective) -> float:
    """Count the bytes that one rank sends, as nccl-tests does for a bus bandwidth."""
    if collective.kind == "send":
        return collective.size_bytes
    n = collective.group.size
    return collective.size_bytes * (2 if collective.kind == "all_reduce" else 1) * (n - 1) / n


def with_smallest_size(collective: Collective) -> Collective:
    """SimAI charges a forward collective for at least 4 KiB."""
    if 0 < collective.size_bytes < _SMALLEST_FORWARD_BYTES:
        return collective._replace(size_bytes=_SMALLEST_FORWARD_BYTES)
    return collective


def _entries(collective: Collective) -> list[Entry]:
    """The entries that can price a collective, best first."""
    kind, group = collective.kind, collective.group.name
    section = _SECTION_OF_GROUP.get(group, "DP")
    if kind == "send":
        return [("PP", "busbw")]
    if kind == "all_reduce":
        return [("TP" if group == "ep" else section, "allreduce")]
    if kind == "all_gather":
        return [(section, "allgather")]
    if kind == "reduce_scatter":
        return [(section, "reducescatter"), (section, "allgather")]
    if group in ("dp", "dp_ep"):
        return [(section, "allgather"), (section, "alltoall")]
    if group == "all":  # a DLRM's embeddings cross the cluster as tokens do to their experts
        return [("DP", "alltoall"), ("EP", "alltoall")]
    return [(section, "alltoall")]
