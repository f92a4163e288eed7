"""How launchers reach their coordinator: through queues and heartbeats in torch's `TCPStore`.

A store does not tell when a client has gone, so a killed launcher would be missed only after the
peer timeout. Each launcher therefore also holds a *lifeline*, an idle connection to the job's first
port, which the system closes however either end dies. After a greeting it carries nothing.
"""

import itertools
import os
import queue
import select
import selectors
import socket
import struct
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from forerun.distributed.health import Heartbeats
from forerun.distributed.store import host_store
from forerun.launcher.coordinator import Connection, Coordinator
from forerun.launcher.messages import Message, decode, encode

_GREETING = struct.Struct("!7sHI")  # It holds `_MAGIC`, the store's port and the launcher's number.
_MAGIC = b"forerun"
_COORDINATOR_QUEUE = "coordinator"
_POLL_SECONDS = 0.02
_POLLS_PER_SECOND = 5000  # The launchers of a large job together ask no more of the store.
_LINGER_SECONDS = 2.0


class CoordinatorServer:
    """Hosts the store, and runs the coordinator in a thread."""

    def __init__(
        self, coordinator: Coordinator, listener: socket.socket, host: str, tick_seconds: float
    ) -> None:
        self._coordinator, self._listener = coordinator, listener
        self._tick_seconds = tick_seconds
        self._store = host_store(host, 0)
        self._heartbeats = Heartbeats(self._store)
        self._connections: dict[int, Connection] = {}
        self._numbers = itertools.count()
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _serve(self) -> None:
        next_tick = time.monotonic() + self._tick_seconds
        while not self._closing.is_set():
            self._poll()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + self._tick_seconds
                silent = self._heartbeats.silent(list(self._connections))
                for number in self._connections.keys() - silent:
                    self._coordinator.hear(self._connections[number])
                self._coordinator.tick()
        self._selector.unregister(self._listener)
        self._listener.close()
        # Closing the store at once could discard a result that the launchers have yet to read.
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._connections and time.monotonic() < deadline:
            self._poll()
        for connection in list(self._connections.values()):
            connection.close()
        self._selector.close()

    def _poll(self) -> None:
        events = self._selector.select(_POLL_SECONDS)
        # A launcher's last messages count, so they are read before its lifeline's end is.
        for entry in _pop_all(self._store, _COORDINATOR_QUEUE):
            sender, _, message = entry.partition(b" ")
            with suppress(KeyError, ValueError):  # The sender was given up, or is a stranger.
                self._coordinator.receive(self._connections[int(sender)], decode(message))
        for key, _ in events:
            if key.fileobj is self._listener:
                with suppress(OSError):
                    self._accept()
            elif key.data in self._connections and not self._greet(key.fd, key.data):
                self._coordinator.lose(self._connections[key.data])

    def _greet(self, lifeline: int, number: int) -> bool:
        """Tell a launcher where the store is. Return False if it has gone, or is a stranger."""
        with suppress(OSError):
            if os.read(lifeline, 4096) == _MAGIC:
                os.write(lifeline, _GREETING.pack(_MAGIC, self._store.port, number))
                return True
        return False

    def _accept(self) -> None:
        lifeline, _ = self._listener.accept()
        number = next(self._numbers)

        def send(message: Message) -> None:
            self._store.queue_push(_launcher_queue(number), encode(message))

        def close() -> None:
            if self._connections.pop(number, None):
                self._selector.unregister(lifeline)
                lifeline.close()

        self._connections[number] = Connection(send, close, _local_address(lifeline))
        self._selector.register(lifeline, selectors.EVENT_READ, number)


class CoordinatorClient:
    """A launcher's connection. Only its thread uses the store, since a call to a store in a frozen
    process never returns, and since the heartbeat must go on however busy the launcher is."""

    def __init__(
        self, lifeline: socket.socket, host: str, timeout_seconds: float, launchers: int
    ) -> None:
        self.address = _local_address(lifeline)
        self.store: dist.Store | None = None
        """It is None until a coordinator has answered."""
        self._lifeline, self._host, self._timeout_seconds = lifeline, host, timeout_seconds
        self._poll_seconds = max(_POLL_SECONDS, launchers / _POLLS_PER_SECOND)
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._silent_seconds = 0.0
        self._checked_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def receive(self, seconds: float) -> Message | None:
        """Return the next message, if one comes in time. A lost connection is a ConnectionError."""
        with suppress(queue.Empty):
            if message := self._inbox.get(timeout=seconds):
                return message
            raise ConnectionError
        # A long gap between two checks means that the whole job was suspended, which is no silence.
        before, self._checked_at = self._checked_at, time.monotonic()
        self._silent_seconds += min(self._checked_at - before, self._timeout_seconds / 4)
        if self._silent_seconds > self._timeout_seconds:
            raise ConnectionError
        return None

    def close(self) -> None:
        self._outbox.put(None)
        self._thread.join(_LINGER_SECONDS)
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_RDWR)

    def _run(self) -> None:
        with self._lifeline, suppress(OSError, ValueError, RuntimeError, struct.error):
            self._lifeline.settimeout(None)
            self._lifeline.sendall(_MAGIC)
            greeting = self._lifeline.recv(_GREETING.size, socket.MSG_WAITALL)
            magic, port, number = _GREETING.unpack(greeting)
            if magic == _MAGIC:
                timeout = timedelta(seconds=self._timeout_seconds)
                self.store = dist.TCPStore(self._host, port, timeout=timeout)
                self._exchange(self.store, number)
        self._inbox.put(None)

    def _exchange(self, store: dist.Store, number: int) -> None:
        heartbeats, is_closing = Heartbeats(store), False
        while not is_closing:
            try:
                outgoing = self._outbox.get(timeout=self._poll_seconds)
                is_closing = outgoing is None
            except queue.Empty:
                outgoing = None
            # torch prints a stack trace when a store has gone, so the lifeline is asked first.
            if _has_closed(self._lifeline):
                return
            if outgoing:
                store.queue_push(_COORDINATOR_QUEUE, b"%d %s" % (number, encode(outgoing)))
            heartbeats.beat(number)
            for entry in _pop_all(store, _launcher_queue(number)):
                self._inbox.put(decode(entry))
            self._silent_seconds = 0.0


def _launcher_queue(number: int) -> str:
    return f"launcher/{number}"


def _pop_all(store: dist.Store, name: str) -> list[bytes]:
    return [store.queue_pop(name, block=False) for _ in range(store.queue_len(name))]


def _has_closed(lifeline: socket.socket) -> bool:
    poller = select.poll()
    poller.register(lifeline, select.POLLIN)
    return bool(poller.poll(0))


def _local_address(connection: socket.socket) -> str:
    address: str = connection.getsockname()[0]
    return address.removeprefix("::ffff:")  # A dual-stack socket spells IPv4 so.
