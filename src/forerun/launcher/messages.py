"""The messages between launchers and their coordinator. They are JSON, and never pickles."""

import json
import typing
from dataclasses import asdict, dataclass

from forerun.launcher.exits import ExitReason


@dataclass(frozen=True)
class JoinRequest:
    """A launcher asks for a place in the next attempt."""

    launcher_rank: int | None  # It is None in an elastic job.
    max_launchers: int
    node_rank: int | None
    processes: int
    is_coordinator: bool
    hostname: str
    address: str
    cores: list[int]
    devices: list[int]
    job: str = ""  # All of a job's launchers have the same one.


@dataclass(frozen=True)
class RankAssignment:
    """The ranks, addresses and devices of one launcher's workers within the job."""

    launcher_rank: int
    launchers: int
    node_rank: int
    nnodes: int
    first_rank: int
    local_world_size: int
    workers_on_these_cores: int
    addresses: list[str]  # These three lists have an entry for each rank.
    local_ranks: list[int]
    devices: list[int | None]

    @property
    def world_size(self) -> int:
        return len(self.addresses)


@dataclass(frozen=True)
class AttemptStart:
    """An attempt begins."""

    assignment: RankAssignment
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


Message = JoinRequest | AttemptStart | ExitReason | WorkersExited | AttemptResult
_TYPES = {kind.__name__: kind for kind in typing.get_args(Message)}
_NESTED = {"assignment": RankAssignment, "cause": ExitReason}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, asdict(message)]).encode()


def decode(content: bytes) -> Message:
    """Parse one message. Anything else raises ValueError."""
    try:
        name, fields = json.loads(content)
        nested = {key: kind(**fields[key]) for key, kind in _NESTED.items() if fields.get(key)}
        message: Message = _TYPES[name](**fields | nested)
    except (TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError("not a launcher's message") from error
    return message
