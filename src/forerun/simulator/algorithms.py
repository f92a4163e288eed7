"""How long one phase of a collective takes under each of ASTRA-sim's algorithms.

A phase ends with a barrier, so only its slowest rank matters. Steps that repeat are multiplied and
not replayed, which is why a hundred thousand ranks cost no more than a few.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from itertools import accumulate, groupby
from typing import Literal, NamedTuple

from forerun.files.errors import UserError
from forerun.simulator.network import PhaseRanks
from forerun.simulator.workload import Kind

AlgorithmName = Literal["ring", "direct", "halvingDoubling", "doubleBinaryTree"]
_MAX_REPLAYED_MESSAGES = 1 << 16  # A round of this many is enough for 8 × 8 × 16 ranks.
_MAX_RING_UNITS = 1 << 17  # On a ring, each peer has its own distance and must be visited.
_ARRIVED, _HANDLED = 0, 1
_Runs = list[tuple[float, int]]  # (ns, how many in a row)


class Algorithm(NamedTuple):
    name: AlgorithmName
    window: int | None = None  # messages that `direct` has under way; all of them by default
    flat: bool = False  # over all ranks at once, as `oneRing`, and not dimension by dimension


def phase_ns(algorithm: Algorithm, kind: Kind, size_bytes: int, peers: PhaseRanks) -> int:
    steps_ns = _ALGORITHMS[algorithm.name](kind, size_bytes, peers, algorithm)
    return peers.endpoint_ns + round(steps_ns)


def size_after(algorithm: Algorithm, kind: Kind, size_bytes: int, ranks: int) -> int:
    if algorithm.name == "doubleBinaryTree" or kind in ("all_reduce", "all_to_all"):
        return size_bytes
    return size_bytes * ranks if kind == "all_gather" else size_bytes // ranks


def _ring(kind: Kind, size_bytes: int, peers: PhaseRanks, _: Algorithm) -> float:
    n = peers.count
    message = size_bytes if kind == "all_gather" else size_bytes // n
    steps = {"all_reduce": 2 * (n - 1), "all_to_all": n * (n - 1) // 2}.get(kind, n - 1)
    reductions = n - 1 if kind in ("all_reduce", "reduce_scatter") else 0
    return _slowest_walk_ns(peers, message, steps) + reductions * peers.reduce_ns(message)


def _slowest_walk_ns(peers: PhaseRanks, size_bytes: int, steps: int) -> float:
    """The longest that `steps` hops round the ring can take, wherever they start.

    The hop into rank r depends on the largest period that divides r: it may leave an axis, or
    close the ring. The worst walk begins or ends at one of those hops.
    """
    if not peers.axes:
        n = peers.count
        hops = [peers.step_ns(size_bytes, rank, (rank + 1) % n) for rank in range(n)]
        reached = list(accumulate(hops * 2, initial=0))
        laps, rest = divmod(steps, n)
        return laps * reached[n] + max(reached[at + rest] - reached[at] for at in range(n))
    if len(peers.axes) == 1 and peers.axes[0].wraps:
        return steps * peers.step_ns(size_bytes, 0, 1)
    periods = [*peers.strides, peers.count]
    times = [peers.step_ns(size_bytes, period - 1, period % peers.count) for period in periods]
    extras = [time - shorter for time, shorter in zip(times, [0, *times], strict=False)]
    starts = {period - shift for period in periods for shift in (0, 1, steps, steps + 1)}
    return max(
        sum(
            ((start + steps) // period - start // period) * extra
            for period, extra in zip(periods, extras, strict=True)
        )
        for start in starts
    )


def _direct(kind: Kind, size_bytes: int, peers: PhaseRanks, algorithm: Algorithm) -> float:
    n = peers.count
    message = size_bytes if kind == "all_gather" else size_bytes // n
    reduce_ns = peers.reduce_ns(message) if kind in ("all_reduce", "reduce_scatter") else 0
    window = min(algorithm.window or n, n - 1)
    rounds = 2 if kind == "all_reduce" else 1
    return DirectExchange(peers, message, reduce_ns, window, rounds).time_ns()


def _halving_doubling(kind: Kind, size_bytes: int, peers: PhaseRanks, _: Algorithm) -> float:
    distances = _powers_of_two_below(peers.count)
    total: float = 0
    if kind != "all_gather":
        for distance in distances:
            size_bytes //= 2
            total += peers.step_ns(size_bytes, 0, distance)
            if distance != distances[-1]:
                total += peers.reduce_ns(size_bytes // 2)
    if kind != "reduce_scatter":
        for distance in reversed(distances):
            total += peers.step_ns(size_bytes, 0, distance)
            size_bytes *= 2
    return total


def _tree(kind: Kind, size_bytes: int, peers: PhaseRanks, _: Algorithm) -> float:
    """The whole chunk goes up the tree and down again, whatever the collective."""
    distances = _powers_of_two_below(peers.count)
    up_ns = sum(peers.step_ns(size_bytes, 0, distance) for distance in distances)
    return 2 * up_ns + (2 * len(distances) - 1) * peers.reduce_ns(size_bytes)


def _powers_of_two_below(n: int) -> list[int]:
    return [1 << level for level in range((n - 1).bit_length())]


_ALGORITHMS: dict[AlgorithmName, Callable[[Kind, int, PhaseRanks, Algorithm], float]] = {
    "ring": _ring,
    "direct": _direct,
    "halvingDoubling": _halving_doubling,
    "doubleBinaryTree": _tree,
}


class DirectExchange(NamedTuple):
    """The `direct` algorithm: rank r sends to r + 1, r + 2, … with `window` messages under way.

    Handling a message that has arrived frees a slot for the next. An all-reduce has a second
    round, which starts once the whole first has arrived; only the first round reduces.
    """

    peers: PhaseRanks
    size_bytes: int
    reduce_ns: int
    window: int
    rounds: int

    def time_ns(self) -> float:
        """Use the cheapest exact method, or rank 0's view if none is affordable."""
        peers = self.peers
        all_at_once = self.window == peers.count - 1
        if all_at_once and self.rounds == 1 and peers.axes:
            return self._slowest_message_ns()
        if all_at_once and len(peers.axes) == 1:
            return self._two_whole_rounds_ns()
        if 1 < self._period() <= _MAX_REPLAYED_MESSAGES // peers.count:
            return self.replayed_ns()
        return self._one_rank_ns()

    def replayed_ns(self) -> float:
        """Replay every message, for ranks that do not all see the same distances."""
        peers, period, others = self.peers, self._period(), self.peers.count - 1
        sent, received, free = [0] * period, [0] * period, [self.window - 1] * period
        first_half: dict[tuple[int, int], float] = {}
        events: list[tuple[float, int, int]] = [(0, _HANDLED, rank) for rank in range(period)]

        def match(rank: int, nth: int, time: float) -> None:
            """A rank's nth message is received once it is there and the rank has sent its own."""
            if (rank, nth) in first_half:
                heappush(events, (max(time, first_half.pop((rank, nth))), _ARRIVED, rank))
            else:
                first_half[rank, nth] = time

        now: float = 0
        while events:
            now, event, rank = heappop(events)
            if event == _ARRIVED:
                received[rank] += 1
                reduce_ns = self.reduce_ns if received[rank] <= others else 0
                heappush(events, (now + peers.endpoint_ns + reduce_ns, _HANDLED, rank))
                continue
            free[rank] += 1
            due = others * (self.rounds if received[rank] >= others else 1)
            while free[rank] and sent[rank] < due:
                target = (rank + sent[rank] % others + 1) % peers.count
                flight_ns = peers.step_ns(self.size_bytes, rank, target) - peers.endpoint_ns
                match(target % period, sent[rank], now + flight_ns)
                match(rank, sent[rank], now)
                sent[rank] += 1
                free[rank] -= 1
        return now

    def _period(self) -> int:
        """Ranks this far apart have the same timeline."""
        if not self.peers.axes:
            return self.peers.count
        outermost = self.peers.axes[-1]
        if outermost.dimension.topology == "Ring" and not outermost.wraps:
            return self.peers.count
        return self.peers.strides[-1]

    def _step_ns(self, peer: int) -> float:
        return self.peers.step_ns(self.size_bytes, 0, peer)

    def _slowest_message_ns(self) -> float:
        return self.reduce_ns + max(
            self._step_ns(place * stride)
            for axis, stride in zip(self.peers.axes, self.peers.strides, strict=True)
            for place in (axis.units // 2, axis.units - 1)
        )

    def _two_whole_rounds_ns(self) -> float:
        """The second message to peer k leaves when the kth of the first round is handled."""
        n, both_ways = self.peers.count, self.peers.axes[0].wraps

        def handled(nth: int) -> float:
            return self._step_ns((nth + 1) // 2 if both_ways else nth) + self.reduce_ns

        last_arrival = handled(n - 1) - self.peers.endpoint_ns - self.reduce_ns
        gate = handled(1 + bisect_left(range(1, n), last_arrival, key=handled))
        # Only the farthest peer and the last can finish last.
        return max(
            max(handled(peer), gate) + self._step_ns(peer) for peer in (n // 2, (n + 1) // 2, n - 1)
        )

    def _one_rank_ns(self) -> float:
        steps = list(self._steps())
        free = _send_round([(0, self.window)], [(ns + self.reduce_ns, n) for ns, n in steps])
        if self.rounds == 2:
            last_arrival = max(free)[0] - self.peers.endpoint_ns - self.reduce_ns
            gate = min(time for time, _ in free if time >= last_arrival)
            free = _send_round([(max(time, gate), slots) for time, slots in free], steps)
        return max(free)[0]

    def _steps(self) -> Iterator[tuple[float, int]]:
        """Yield the runs of equal step times, to peers 1, 2, … in order."""
        if not self.peers.axes:
            yield from ((self._step_ns(peer), 1) for peer in range(1, self.peers.count))
        for axis, stride in zip(self.peers.axes, self.peers.strides, strict=True):
            if axis.dimension.topology == "Ring":
                if axis.units > _MAX_RING_UNITS:
                    raise UserError(
                        f"this direct algorithm is limited to rings of {_MAX_RING_UNITS:,} units"
                    )
                times = (self._step_ns(place * stride) for place in range(1, axis.units))
                yield from ((ns, stride * len(list(run))) for ns, run in groupby(times))
            else:
                yield self._step_ns(stride), stride * (axis.units - 1)


def _send_round(free: _Runs, steps: _Runs) -> _Runs:
    """Give each step to the window's first free slot, and return when the slots are free again."""
    window = sum(count for _, count in free)
    heapify(free)
    for ns, count in steps:
        while count:
            if count >= 2 * window and max(free)[0] <= free[0][0] + ns:
                laps, count = divmod(count, window)  # the slots now simply take turns
                free = [(time + laps * ns, slots) for time, slots in free]
                continue
            time, slots = heappop(free)
            used = min(slots, count)
            heappush(free, (time + ns, used))
            if slots > used:
                heappush(free, (time, slots - used))
            count -= used
    return free
