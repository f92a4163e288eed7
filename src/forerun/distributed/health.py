"""Heartbeats, which tell which rank has died or hangs.

A failed collective says only that some socket closed or timed out. So each rank keeps a
heartbeat in the store, beside the number of collectives that it has started.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch.distributed as dist

from forerun.cluster.description import format_ranks
from forerun.distributed.store import wait_for_key
from forerun.files.errors import PeerFailure

logger = logging.getLogger(__name__)

_BEATS_TO_DIAGNOSE = 4
_NETWORK_ERRORS = ("gloo", "NCCL", "Timed out", "Connection closed", "Connection reset")


class Heartbeats:
    """A counter in a store for each rank or launcher, which it raises for as long as it lives."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._seen: dict[int, int] = {}

    def beat(self, member: int) -> None:
        self._store.add(f"heartbeat/{member}", 1)

    def silent(self, members: Sequence[int]) -> list[int]:
        """Return those of `members` that have not beaten since the last call asked about them."""
        before = self._seen
        self._seen = {member: self._store.add(f"heartbeat/{member}", 0) for member in members}
        return [member for member in members if before.get(member) == self._seen[member]]


class HeartbeatMonitor:
    """Publishes this rank's heartbeat from a thread, and reads the others' after a failure."""

    def __init__(self, store: dist.Store, rank: int, nranks: int, timeout_seconds: float) -> None:
        self._store, self._rank, self._nranks = store, rank, nranks
        self._timeout_seconds = timeout_seconds
        self._beat_seconds = max(0.2, nranks / 1000)
        self._collectives = 0
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, *, log_stalls: bool) -> None:
        """NCCL answers a timeout by aborting the process, so there the thread must `log_stalls`."""
        self._publish()
        self._thread = threading.Thread(
            target=self._send_heartbeats, args=[log_stalls], daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread:
            self._thread.join(timeout=1)

    def count_collective(self) -> None:
        self._collectives += 1

    def is_first_with(self, news: str) -> bool:
        return self._store.add(f"news/{news}", 1) == 1

    def wait_for(self, ranks: Sequence[int], name: str) -> None:
        """Wait until these ranks have called this too, for as long as their heartbeats go on."""
        done = f"done/{name}"
        with self.diagnosing_failures():
            if self._rank in ranks and self._store.add(f"{done}/count", 1) == len(ranks):
                self._store.set(done, "")
            heartbeats = Heartbeats(self._store)
            seconds = 1.0  # The wait is mostly over before any heartbeat has to be read.
            while not wait_for_key(self._store, done, time.monotonic() + seconds):
                seconds = self._timeout_seconds
                if silent := heartbeats.silent(ranks):
                    raise PeerFailure(f"{format_ranks(silent)} died or froze")

    @contextmanager
    def diagnosing_failures(self) -> Iterator[None]:
        """Turn a failure of the network into a message that names the rank."""
        try:
            yield
        except RuntimeError as error:
            is_network = any(text in str(error) for text in _NETWORK_ERRORS)
            if not (is_network or isinstance(error, dist.DistError)):
                raise
            diagnosis = self._with_timeout(self._shared_diagnosis)
            raise PeerFailure(diagnosis or f"the ranks lost touch: {error}") from error

    def _send_heartbeats(self, log_stalls: bool) -> None:
        seen = stalled_beats = 0
        with suppress(RuntimeError):  # The main thread will find the store gone too.
            while not self._stopped.wait(self._beat_seconds):
                self._publish()
                before, seen = seen, self._collectives
                stalled_beats = stalled_beats + 1 if before == seen else 0
                if log_stalls and stalled_beats == int(self._timeout_seconds / self._beat_seconds):
                    threading.Thread(target=self._warn, daemon=True).start()

    def _warn(self) -> None:
        if diagnosis := self._with_timeout(self._diagnose):
            logger.error("%s", diagnosis)

    def _publish(self) -> None:
        self._store.set(f"collectives/{self._rank}", str(self._collectives))
        Heartbeats(self._store).beat(self._rank)

    def _shared_diagnosis(self) -> str:
        """The first diagnosis stands, since the ranks that then leave would be blamed too."""
        key = "diagnosis"
        if not self._store.check([key]) and (diagnosis := self._diagnose()):
            self._store.compare_set(key, "", diagnosis)
        return self._store.get(key).decode() if self._store.check([key]) else ""

    def _diagnose(self) -> str:
        ranks, heartbeats = range(self._nranks), Heartbeats(self._store)
        others = [rank for rank in ranks if rank != self._rank]
        heartbeats.silent(others)
        time.sleep(_BEATS_TO_DIAGNOSE * self._beat_seconds)
        if silent := heartbeats.silent(others):
            return f"{format_ranks(silent)} died or froze"
        counts = [self._store.add(f"collectives/{rank}", 0) for rank in ranks]
        if min(counts) == max(counts):
            return ""
        behind = [rank for rank in ranks if counts[rank] == min(counts)]
        return (
            f"{format_ranks(behind)} kept the others waiting for {self._timeout_seconds:g} s; "
            "if that is no hang, raise --peer_timeout_seconds"
        )

    def _with_timeout(self, diagnose: Callable[[], str]) -> str:
        """Diagnose in a thread, because a store in a frozen process never answers."""
        diagnoses = ["rank 0, or the launcher on its node, died or froze"]

        def run() -> None:
            with suppress(RuntimeError):
                diagnoses.append(diagnose())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(timeout=5 + 2 * _BEATS_TO_DIAGNOSE * self._beat_seconds)
        return diagnoses[-1]
