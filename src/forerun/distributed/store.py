"""The key-value store through which a job's ranks rendezvous."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

from forerun.cluster.description import format_ranks
from forerun.cluster.inputs import endpoint
from forerun.cluster.network import listen
from forerun.distributed.strategy import launcher_hosts_store
from forerun.files.errors import PeerFailure

_POLL_SECONDS = 0.01
_RETRY_SECONDS = 0.05


def join_store(host: str, port: int, rank: int, nranks: int, timeout_seconds: float) -> dist.Store:
    """Return the store once every rank has come. A rank that comes straight from an earlier job
    at this port may first reach that job's store, as rank 0 is about to close it."""

    def attempt() -> dist.Store:
        if rank == 0 and not launcher_hosts_store():
            store = host_store(host, port)
        else:
            # torch would wait too, but in long pauses and with a stack trace for each.
            connect_to_rank0(host, port, timeout_seconds).close()
            store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_seconds))
        return wait_for_ranks(store, rank, nranks, timeout_seconds)

    try:
        return attempt()
    except (StoreLost, dist.DistError):
        if rank == 0 or launcher_hosts_store():
            raise
    return attempt()


def host_store(host: str, port: int) -> dist.TCPStore:
    """Host a store that, unlike torch's own, stays on loopback if `host` is. Port 0 picks one."""
    listener = listen(host, port)
    bound = listener.getsockname()[1]
    return dist.TCPStore(
        host, bound, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def connect_to_rank0(
    host: str, port: int, timeout_seconds: float, meanwhile: Callable[[], None] = lambda: None
) -> socket.socket:
    """Retry until rank 0 listens. `meanwhile` is called before each try, and may raise."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        meanwhile()
        try:
            return socket.create_connection((host, port), timeout=min(timeout_seconds, 5))
        except (OSError, UnicodeError) as error:  # A pod's name resolves only once it runs.
            if time.monotonic() > deadline:
                raise PeerFailure(
                    f"rank 0 did not arrive within {timeout_seconds:g} s: nothing answers at "
                    f"{endpoint(host, port)} ({getattr(error, 'strerror', None) or error})"
                ) from None
        time.sleep(_RETRY_SECONDS)


class StoreLost(PeerFailure):
    """The store closed while the ranks were arriving."""


def wait_for_ranks(store: dist.Store, rank: int, nranks: int, timeout_seconds: float) -> dist.Store:
    """Wait for every rank, and return a prefix of the store that no earlier attempt has written to.

    A store may outlive a restart, and restart counts differ between nodes. So each rank posts
    a fresh nonce, and rank 0 answers under that nonce with the new prefix.
    """
    nonce, deadline = os.urandom(8).hex(), time.monotonic() + timeout_seconds
    store.set(f"forerun/greeting/{rank}", nonce)
    try:
        if rank == 0:
            _answer_greetings(store, nonce, nranks, deadline)
        elif not wait_for_key(store, f"forerun/answer/{nonce}", deadline):
            raise PeerFailure(f"rank 0 did not arrive within {timeout_seconds:g} s")
        prefixed = dist.PrefixStore(store.get(f"forerun/answer/{nonce}").decode(), store)
        prefixed.set(f"arrived/{rank}", "")
        all_came = wait_for_key(prefixed, "absent", deadline) and prefixed.get("absent") == b"0"
        absent = [] if all_came else _absent(prefixed, range(1, nranks))
    except dist.DistError:
        raise StoreLost("rank 0 left before all the ranks had arrived") from None
    if absent:
        if rank == 0:
            time.sleep(1)  # Its store tells the others whom they were waiting for.
        raise PeerFailure(f"{format_ranks(absent)} did not arrive within {timeout_seconds:g} s")
    return prefixed


def _answer_greetings(store: dist.Store, name: str, nranks: int, deadline: float) -> None:
    prefixed, absent = dist.PrefixStore(name, store), list(range(1, nranks))
    store.set(f"forerun/answer/{name}", name)
    while absent and time.monotonic() < deadline:
        for rank in absent:
            if store.check([key := f"forerun/greeting/{rank}"]):
                store.set(f"forerun/answer/{store.get(key).decode()}", name)
        time.sleep(_POLL_SECONDS)
        absent = _absent(prefixed, absent)
    prefixed.set("absent", str(len(absent)))


def _absent(store: dist.Store, ranks: Sequence[int]) -> list[int]:
    return [rank for rank in ranks if not store.check([f"arrived/{rank}"])]


def wait_for_key(store: dist.Store, key: str, deadline: float) -> bool:
    pause = _POLL_SECONDS / 10
    while not store.check([key]):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(1.2 * pause, 10 * _POLL_SECONDS))
    return True
