"""The connections between the launchers and their coordinator, each served by a thread."""

import asyncio
import queue
import socket
import threading
from contextlib import suppress

from forerun.launcher.coordinator import Connection, Coordinator
from forerun.launcher.messages import MAX_MESSAGE_BYTES, Heartbeat, Message, decode, encode

_LINGER_SECONDS = 2.0


class CoordinatorServer:
    def __init__(self, coordinator: Coordinator, listener: socket.socket, tick: float) -> None:
        self._coordinator, self._listener, self._tick = coordinator, listener, tick
        self._handlers: set[asyncio.Task[object] | None] = set()
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await asyncio.start_server(
            self._listen, sock=self._listener, limit=MAX_MESSAGE_BYTES, backlog=socket.SOMAXCONN
        )
        clock = asyncio.create_task(self._run_clock())
        await self._closing.wait()
        clock.cancel()
        server.close()
        if handlers := list(filter(None, self._handlers)):
            # Closing first could discard a result that the launchers have yet to read.
            await asyncio.wait(handlers, timeout=_LINGER_SECONDS)

    async def _run_clock(self) -> None:
        while True:
            await asyncio.sleep(self._tick)
            self._coordinator.tick()

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def send(message: Message) -> None:
            if not writer.is_closing():
                writer.write(encode(message))

        self._handlers.add(task := asyncio.current_task())
        connection = Connection(
            send, writer.close, _local_address(writer.get_extra_info("sockname"))
        )
        with suppress(OSError, ValueError, asyncio.CancelledError):
            while line := await reader.readline():
                self._coordinator.receive(connection, decode(line))
        self._coordinator.lose(connection)
        self._handlers.remove(task)


class CoordinatorClient:
    """A launcher's connection. Its thread answers heartbeats, however busy the launcher is."""

    def __init__(self, connection: socket.socket, timeout_seconds: float) -> None:
        connection.settimeout(timeout_seconds / 2)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = _local_address(connection.getsockname())
        self._connection, self._sending = connection, threading.Lock()
        self.was_answered = False
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # `receive` reports a lost connection.
            self._connection.sendall(encode(message))

    def receive(self, seconds: float) -> Message | None:
        """Return the next message, if one comes in time. A lost connection is a ConnectionError."""
        try:
            message = self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None
        if message is None:
            raise ConnectionError
        return message

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _listen(self) -> None:
        pending = b""
        with suppress(OSError, ValueError):
            while len(pending) < MAX_MESSAGE_BYTES and (chunk := self._read()):
                *lines, pending = (pending + chunk).split(b"\n")
                for message in map(decode, lines):
                    self.was_answered = True
                    (self.send if isinstance(message, Heartbeat) else self._inbox.put)(message)
        self._inbox.put(None)

    def _read(self) -> bytes:
        """Wait twice, since the first wait may have run out while the whole job was suspended."""
        with suppress(TimeoutError):
            return self._connection.recv(1 << 16)
        return self._connection.recv(1 << 16)


def _local_address(socket_name: tuple[str, int]) -> str:
    return socket_name[0].removeprefix("::ffff:")  # A dual-stack socket spells IPv4 so.
