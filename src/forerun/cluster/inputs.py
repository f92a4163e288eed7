"""What discovery reads: variables, flags and `host:port` endpoints. Each error names its input."""

import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun.cluster import machine
from forerun.cluster.description import ClusterError
from forerun.settings.cluster import MAX_PROCESSES, DiscoverySettings

DEFAULT_PORT = 6170
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[^\[\]\s]+)\]|(?P<host>[^\[\]:\s]+))(?::(?P<port>[^:]+))?")
_LAST_PORT = 65535


class Variables:
    """An empty variable counts as unset. `trigger` is the one that makes the others necessary."""

    def __init__(self, environ: Mapping[str, str], trigger: str | None = None) -> None:
        self._values = {name: value.strip() for name, value in environ.items() if value.strip()}
        self._trigger = trigger

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> str | None:
        return self._values.get(name)

    def text(self, name: str) -> str:
        if name not in self:
            reason = f", though {self._trigger} is" if self._trigger else ""
            raise ClusterError("missing_variable", f"{name} is not set{reason}")
        return self._values[name]

    def integer(self, name: str) -> int:
        return parse_integer(self.text(name), name)

    def count(self, name: str, at_least: int = 0) -> int:
        return parse_count(self.text(name), name, at_least)

    def index(self, name: str, count: int, counted_by: str) -> int:
        return check_index(self.integer(name), name, count, counted_by)

    def port(self, name: str) -> int:
        return check_port(self.integer(name), name)


def parse_integer(text: str, name: str) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        cause = f"{name}: expected a whole number, got {reprlib.repr(text)}"
        raise ClusterError("bad_integer", cause)
    return int(text)


def parse_count(text: str, name: str, at_least: int = 0) -> int:
    count = parse_integer(text, name)
    if not at_least <= count <= MAX_PROCESSES:
        cause = f"{name}: expected {at_least} to {MAX_PROCESSES:,}, got {count}"
        raise ClusterError("bad_integer", cause)
    return count


def check_index(index: int, name: str, count: int, counted_by: str) -> int:
    if not 0 <= index < count:
        raise ClusterError(
            "rank_out_of_range",
            f"{name}: {index} is out of range; it counts from 0, and {counted_by} gives {count}",
        )
    return index


def check_port(port: int, name: str) -> int:
    if not 1 <= port <= _LAST_PORT:
        raise ClusterError("bad_port", f"{name}: {port} is not a port from 1 to {_LAST_PORT}")
    return port


def split_list(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


class FirstPort(NamedTuple):
    number: int
    origin: str  # An error names this flag or variable.


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_endpoint(text: str, name: str, default_port: int | None = None) -> tuple[str, int]:
    if found := _ENDPOINT.fullmatch(text):
        port = parse_integer(found["port"], name) if found["port"] else default_port
        if port is not None:
            return found["ipv6"] or found["host"], check_port(port, name)
    raise ClusterError("bad_list", f"{name}: expected host:port, got {reprlib.repr(text)}")


def consecutive_endpoints(
    hosts: Sequence[str], counts: Sequence[int], first: FirstPort, listed_by: str
) -> tuple[str, ...]:
    """Give each host's processes the ports from `first` upwards."""
    if sum(counts) > MAX_PROCESSES:
        raise ClusterError("bad_list", f"{listed_by}: more than {MAX_PROCESSES:,} processes")
    check_port(first.number + max(counts) - 1, f"{first.origin} with {max(counts)} processes")
    return distinct(
        (
            endpoint(host, first.number + offset)
            for host, count in zip(hosts, counts, strict=True)
            for offset in range(count)
        ),
        listed_by,
    )


def distinct(endpoints: Iterable[str], listed_by: str) -> tuple[str, ...]:
    uses = Counter(endpoints)
    for address, count in uses.items():
        if count > 1:
            cause = f"{listed_by}: {count} processes would share {address}"
            raise ClusterError("duplicate_endpoint", cause)
    return tuple(uses)


@dataclass(frozen=True)
class DiscoveryInputs:
    """The variables and flags that a source is given, with the rules for which one wins."""

    variables: Variables
    flags: DiscoverySettings
    default_processes: int

    def first_port(self, *names: str, default: int = DEFAULT_PORT) -> FirstPort:
        """Take the flag, else the first of these variables that is set, else the default."""
        if (port := self.flags.started_port) is not None:
            return FirstPort(check_port(port, "--started_port"), "--started_port")
        for name in names:
            if name in self.variables:
                return FirstPort(self.variables.port(name), name)
        return FirstPort(default, "the default --started_port")

    def processes_per_node(self) -> int:
        """Return how many workers to start on each node, where the source describes nodes."""
        if self.flags.nproc_per_node:
            return self.flags.nproc_per_node
        match self.variables.get("PET_NPROC_PER_NODE"):
            case None | "auto":
                return self.default_processes
            case "cpu":
                return machine.usable_cores()
            case "gpu":
                if gpus := machine.visible_gpus():
                    return gpus
                raise ClusterError("conflict", "PET_NPROC_PER_NODE is gpu, but no GPU is visible")
            case _:
                return self.variables.count("PET_NPROC_PER_NODE", at_least=1)

    def processes_per_task(self, tasks_here: int, counted_by: str, *, one_per_node: bool) -> int:
        """A task of srun or mpirun that has its node to itself stands for the whole node."""
        if one_per_node:
            return self.flags.nproc_per_node or self.default_processes
        self.check_running(tasks_here, counted_by)
        return 1

    def check_running(self, processes_here: int, counted_by: str) -> None:
        if self.flags.nproc_per_node not in (None, processes_here):
            raise ClusterError(
                "conflict",
                f"--nproc_per_node is {self.flags.nproc_per_node}, but by {counted_by} this node "
                f"already runs {processes_here}; leave the flag out",
            )


def ranks_of(index: int, processes: int) -> tuple[int, ...]:
    """Return the ranks of the `index`th node or task, when each has so many processes."""
    return tuple(range(index * processes, (index + 1) * processes))
