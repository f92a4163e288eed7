"""The key-value store at which a job's processes meet."""

import socket
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from forerun.cluster.endpoints import endpoint
from forerun.cluster.network import listen
from forerun.distributed.health import StoreLost, call_roll
from forerun.distributed.strategy import launcher_hosts_store
from forerun.files.errors import PeerFailure

_SECONDS_BETWEEN_KNOCKS = 0.05


def join_at(host: str, port: int, rank: int, nranks: int, timeout_seconds: float) -> dist.Store:
    """Once every rank has come. One that comes straight from an earlier job at this port may
    first reach that job's store, as rank 0 is about to close it."""

    def attempt() -> dist.Store:
        store = open_store(host, port, is_first=rank == 0, timeout_seconds=timeout_seconds)
        return call_roll(store, rank, nranks, timeout_seconds)

    try:
        return attempt()
    except (StoreLost, dist.DistError):
        if rank == 0 or launcher_hosts_store():
            raise
    return attempt()


def open_store(host: str, port: int, *, is_first: bool, timeout_seconds: float) -> dist.TCPStore:
    """Rank 0 hosts it, unless a launcher does."""
    if is_first and not launcher_hosts_store():
        return host_store(host, port)
    # torch would wait too, but in long pauses and with a stack trace for each.
    reach_first_rank(host, port, timeout_seconds).close()
    return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_seconds))


def host_store(host: str, port: int) -> dist.TCPStore:
    """On loopback alone if `host` is that; torch's own listens everywhere. Port 0 picks one."""
    listener = listen(host, port)
    bound = listener.getsockname()[1]
    return dist.TCPStore(
        host, bound, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach_first_rank(
    host: str, port: int, timeout_seconds: float, meanwhile: Callable[[], None] = lambda: None
) -> socket.socket:
    """Knock until it listens. `meanwhile` is called before each knock, and may raise."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        meanwhile()
        try:
            return socket.create_connection((host, port), timeout=min(timeout_seconds, 5))
        except (OSError, UnicodeError) as error:  # a pod's name resolves only once it runs
            if time.monotonic() > deadline:
                raise PeerFailure(
                    f"rank 0 did not arrive within {timeout_seconds:g} s: nothing answers at "
                    f"{endpoint(host, port)} ({getattr(error, 'strerror', None) or error})"
                ) from None
        time.sleep(_SECONDS_BETWEEN_KNOCKS)
