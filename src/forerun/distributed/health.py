"""Knowing which rank is at fault: one that never came, has died or hangs.

A failed collective says only that some socket closed or timed out. So each rank keeps a pulse in
the store, with the number of collectives that it has started.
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

_BEATS_TO_JUDGE = 4
_SIGNS_OF_THE_NETWORK = ("gloo", "NCCL", "Timed out", "Connection closed", "Connection reset")


class HeartbeatMonitor:
    def __init__(self, store: dist.Store, rank: int, nranks: int, timeout_seconds: float) -> None:
        self._store, self._rank, self._nranks = store, rank, nranks
        self._timeout_seconds = timeout_seconds
        self._beat_seconds = max(0.2, nranks / 1000)
        self._collectives = 0
        self._stopped = threading.Event()
        self._pulse: threading.Thread | None = None

    def start(self, *, speak_up: bool) -> None:
        """NCCL answers a timeout by aborting the process, so there the pulse must `speak_up`."""
        self._publish(0)
        self._pulse = threading.Thread(target=self._beat, args=[speak_up], daemon=True)
        self._pulse.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._pulse:
            self._pulse.join(timeout=1)

    def count_collective(self) -> None:
        self._collectives += 1

    def is_first_with(self, news: str) -> bool:
        return self._store.add(f"news/{news}", 1) == 1

    def wait_for(self, ranks: Sequence[int], occasion: str) -> None:
        """Until these ranks have called this too, however long that takes, so long as they live."""
        done = f"done/{occasion}"
        with self.blamed():
            if self._rank in ranks and self._store.add(f"{done}/count", 1) == len(ranks):
                self._store.set(done, "")
            pulses: dict[int, list[int]] = {}
            seconds = 1.0  # mostly it is over before any pulse has to be read
            while not wait_for_key(self._store, done, time.monotonic() + seconds):
                seconds = self._timeout_seconds
                before, pulses = pulses, {rank: self._read(rank) for rank in ranks}
                if silent := [rank for rank in ranks if before.get(rank) == pulses[rank]]:
                    raise PeerFailure(f"{format_ranks(silent)} died or froze")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns a failure of the network into a message that names the rank."""
        try:
            yield
        except RuntimeError as error:
            told = any(sign in str(error) for sign in _SIGNS_OF_THE_NETWORK)
            if not (told or isinstance(error, dist.DistError)):
                raise
            verdict = self._unless_the_store_is_lost(self._shared_verdict)
            raise PeerFailure(verdict or f"the ranks lost touch: {error}") from error

    def _beat(self, speak_up: bool) -> None:
        beats, seen, stalled_beats = 0, 0, 0
        with suppress(RuntimeError):  # the main thread will find the store gone too
            while not self._stopped.wait(self._beat_seconds):
                self._publish(beats := beats + 1)
                stalled_beats = stalled_beats + 1 if seen == (seen := self._collectives) else 0
                if speak_up and stalled_beats == int(self._timeout_seconds / self._beat_seconds):
                    threading.Thread(target=self._warn, daemon=True).start()

    def _warn(self) -> None:
        if verdict := self._unless_the_store_is_lost(self._judge):
            logger.error("%s", verdict)

    def _publish(self, beats: int) -> None:
        self._store.set(f"pulse/{self._rank}", f"{beats} {self._collectives}")

    def _read(self, rank: int) -> list[int]:
        key = f"pulse/{rank}"
        return list(map(int, self._store.get(key).split())) if self._store.check([key]) else [0, 0]

    def _shared_verdict(self) -> str:
        """The first to be reached stands, since those who then leave would be blamed too."""
        if not self._store.check(["verdict"]) and (verdict := self._judge()):
            self._store.compare_set("verdict", "", verdict)
        return self._store.get("verdict").decode() if self._store.check(["verdict"]) else ""

    def _judge(self) -> str:
        ranks = range(self._nranks)
        before = [self._read(rank) for rank in ranks]
        time.sleep(_BEATS_TO_JUDGE * self._beat_seconds)
        after = [self._read(rank) for rank in ranks]
        if silent := [rank for rank in ranks if rank != self._rank and before[rank] == after[rank]]:
            return f"{format_ranks(silent)} died or froze"
        counts = [collectives for _, collectives in after]
        if min(counts) == max(counts):
            return ""
        behind = [rank for rank in ranks if counts[rank] == min(counts)]
        return (
            f"{format_ranks(behind)} kept the others waiting for {self._timeout_seconds:g} s; "
            "if that is no hang, raise --peer_timeout_seconds"
        )

    def _unless_the_store_is_lost(self, judge: Callable[[], str]) -> str:
        """In a thread, because a store in a frozen process never answers."""
        verdicts = ["rank 0, or the launcher on its node, died or froze"]

        def run() -> None:
            with suppress(RuntimeError):
                verdicts.append(judge())

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(timeout=5 + 2 * _BEATS_TO_JUDGE * self._beat_seconds)
        return verdicts[-1]
