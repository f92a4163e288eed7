"""What the engine needs to know about a network. Anything with a `route` method will do."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from forerun.simulator.workload import Collective


class Link(NamedTuple):
    """Something that phases queue for.

    Phases are assigned to its `queues` in rotation, and each queue runs `slots` of them at once.
    Every class of rank has its own copy of a link, unless it is `shared`.
    """

    name: str
    queues: int = 1
    slots: int = 1
    shared: bool = False


class Phase(NamedTuple):
    link: Link
    ns: int


class Chunks(NamedTuple):
    """`copies` equal pieces of a collective, each of which goes through `phases` in order."""

    copies: int
    phases: Sequence[Phase]


class CostModel(Protocol):
    def route(self, collective: Collective) -> Sequence[Chunks]:
        """Say how the collective occupies links. With no chunks, it is done at once."""


def split(size_bytes: int, chunks: int) -> list[tuple[int, int]]:
    """Split a size into (copies, bytes): equal pieces, and a shorter one for any remainder."""
    piece = max(1, size_bytes // chunks)
    copies, remainder = divmod(size_bytes, piece)
    return [(count, size) for count, size in ((copies, piece), (1, remainder)) if count and size]
