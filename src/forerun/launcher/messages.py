"""What launchers and their coordinator say to each other, as lines of JSON."""

import json
import typing
from dataclasses import asdict, dataclass

from forerun.launcher.exits import ExitReason

MAX_MESSAGE_BYTES = 1 << 24


@dataclass(frozen=True)
class JoinRequest:
    """A launcher asks for a place in the next attempt."""

    launcher_rank: int | None  # None in an elastic job
    most_launchers: int
    node_rank: int | None
    processes: int
    hosts_the_meeting: bool
    hostname: str
    address: str
    cores: list[int]
    devices: list[int]
    job: str = ""  # what all of a job's launchers have in common


@dataclass(frozen=True)
class RankAssignment:
    """Where one launcher's workers stand in the job."""

    launcher_rank: int
    launchers: int
    node_rank: int
    nnodes: int
    first_rank: int
    first_local_rank: int
    local_world_size: int
    workers_on_these_cores: int
    addresses: list[str]  # these three have an entry for each rank
    local_ranks: list[int]
    devices: list[int | None]

    @property
    def world_size(self) -> int:
        return len(self.addresses)


@dataclass(frozen=True)
class AttemptStart:
    """An attempt begins."""

    placement: RankAssignment
    run_id: str
    store_port: int
    restarts: int
    max_restarts: int


@dataclass(frozen=True)
class WorkersExited:
    """None of this launcher's workers runs any more."""


@dataclass(frozen=True)
class AttemptResult:
    """The attempt is over on every node. It has no cause if it succeeded."""

    cause: ExitReason | None
    is_final: bool


@dataclass(frozen=True)
class Heartbeat:
    """A sign of life."""


Message = JoinRequest | AttemptStart | ExitReason | WorkersExited | AttemptResult | Heartbeat
_TYPES = {kind.__name__: kind for kind in typing.get_args(Message)}
_NESTED = {"placement": RankAssignment, "cause": ExitReason}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, asdict(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises ValueError for anything else, such as a port scanner's greeting."""
    try:
        name, fields = json.loads(line)
        nested = {key: kind(**fields[key]) for key, kind in _NESTED.items() if fields.get(key)}
        message: Message = _TYPES[name](**fields | nested)
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError("not a launcher's message") from error
    return message
