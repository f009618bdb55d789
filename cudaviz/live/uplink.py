"""Batches on their way from a child process to the recording that follows it.

They go through a Unix socket that has no file. So nothing is left behind, what was sent outlives
a kill, and each side hears of the other's death.
"""

import io
import os
import select
import socket
import struct
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from cudaviz._util.clock import steady_s
from cudaviz._util.startup._cudaviz_child import is_own_user, message
from cudaviz.formats import container
from cudaviz.live.claim import is_at
from cudaviz.trace.tables import Tables, concat

_LENGTHS = struct.Struct(">QQ")
_SEND_EVERY_S = 0.35
# Each message costs the parent milliseconds, and a DataLoader has many workers.
_SEND_SAMPLES_EVERY_S = 3.0
# A parent that reads nothing for this long has lost the child.
_PATIENCE_S = 30.0
# For the rest of a message that is larger than the socket's buffer.
_WAIT_FOR_MORE_MS = 10
_LONGEST_READ_S = 0.1


class Sender(msgspec.Struct, frozen=True):
    """What a child says of itself with each message."""

    pid: int
    name: str = ""
    uses_gpu: bool = False
    sent_ns: int = 0
    # Why it cannot record.
    failure: str | None = None


class Socket:
    """A daemon closes all descriptors, and its own next file may then get this one's number."""

    def __init__(self, descriptor: int, timeout_s: float | None) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.settimeout(timeout_s)
        self._identity = os.fstat(descriptor)

    @classmethod
    def listening(cls, address: str, timeout_s: float | None) -> "Socket":
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(f"\0{address}")
            server.listen(socket.SOMAXCONN)
            return cls(server.detach(), timeout_s)

    def __call__(self) -> socket.socket:
        if not is_at(self._socket.fileno(), self._identity):
            self._socket.detach()
            raise ConnectionError("The socket is closed.")
        return self._socket

    @property
    def descriptors(self) -> list[int]:
        """Its own, until it is closed."""
        with suppress(OSError):
            return [self().fileno()]
        return []

    def accept(self) -> socket.socket:
        while not is_own_user(connection := self().accept()[0]):
            connection.close()
        return connection

    def close(self) -> None:
        """Also for any forked child that has a copy, and for a thread that waits on it."""
        with suppress(OSError):
            self().shutdown(socket.SHUT_RDWR)
        self.abandon()

    def abandon(self) -> None:
        with suppress(OSError):
            self().close()


class Uplink:
    """The child's end. `on_loss` is called once if the parent has gone."""

    def __init__(
        self, descriptor: int, describe: Callable[[], Sender], on_loss: Callable[[], None]
    ) -> None:
        self.socket = Socket(descriptor, _PATIENCE_S)
        self._describe, self._on_loss = describe, on_loss
        self._batches: list[Tables] = []
        self._sent_at, self._has_events, self._is_lost = steady_s(), False, False

    def add(self, batch: Tables, most_rows: int) -> None:
        self._batches.append(batch)
        self._has_events |= bool(batch.filled.keys() - {"samples", "stacks", "sources", "texts"})
        period_s = _SEND_EVERY_S if self._has_events else _SEND_SAMPLES_EVERY_S
        is_full = sum(each.row_count for each in self._batches) >= most_rows
        if is_full or batch.info.end_ns is not None or steady_s() - self._sent_at >= period_s:
            self.flush()

    def flush(self) -> None:
        batches, self._batches = self._batches, []
        self._sent_at, self._has_events = steady_s(), False
        if batches:
            self.send(b"".join(container.sealed_chunks(concat(batches, batches[-1].info))))

    def send(self, body: bytes = b"") -> None:
        if self._is_lost:
            return
        content = memoryview(message(msgspec.json.encode(self._describe()), body))
        try:
            while content:
                content = content[self.socket().send(content, socket.MSG_NOSIGNAL) :]
        except OSError:
            self._is_lost = True
            self._on_loss()


class Delivery(NamedTuple):
    # Tells the connections apart, as a pid may be used again.
    key: int
    # None once the connection has closed.
    sender: Sender | None
    batch: Tables | None = None


class Inbox:
    """The parent's end. It needs no thread: a child waits while its socket's buffer is full."""

    def __init__(self) -> None:
        self.address = f"cudaviz-{uuid.uuid4().hex}"
        self._server = Socket.listening(self.address, 0)
        self._connections: dict[int, tuple[Socket, bytearray]] = {}
        self._count = 0

    def read(self) -> Iterator[Delivery]:
        with suppress(OSError):
            while True:
                self._connections[self._count] = (
                    Socket(self._server.accept().detach(), 0),
                    bytearray(),
                )
                self._count += 1
        for key, (connection, received) in list(self._connections.items()):
            is_open = _receive(connection, received)
            while (size := _first_size(received)) <= len(received):
                start = _LENGTHS.size + _LENGTHS.unpack_from(received)[0]
                header, body = received[_LENGTHS.size : start], received[start:size]
                del received[:size]
                batch = container.read(io.BytesIO(body), "a child's batch") if body else None
                yield Delivery(key, msgspec.json.decode(header, type=Sender), batch)
            if not is_open:
                self._connections.pop(key)[0].close()
                yield Delivery(key, None)

    def close(self) -> None:
        for each in self._sockets():
            each.close()

    def abandon(self) -> None:
        """In a forked child."""
        for each in self._sockets():
            each.abandon()

    def _sockets(self) -> list[Socket]:
        return [self._server, *(connection for connection, _ in self._connections.values())]


def _first_size(received: bytearray) -> int:
    is_known = len(received) >= _LENGTHS.size
    return _LENGTHS.size + (sum(_LENGTHS.unpack_from(received)) if is_known else 0)


def _receive(connection: Socket, received: bytearray) -> bool:
    """Add what has come. Returns whether more may."""
    deadline = steady_s() + _LONGEST_READ_S
    while True:
        try:
            if not (more := connection().recv(1 << 20)):
                return False
            received += more
        except BlockingIOError:
            if not received or _first_size(received) <= len(received):
                return True
            waiting = select.poll()
            waiting.register(connection(), select.POLLIN)
            if steady_s() > deadline or not waiting.poll(_WAIT_FOR_MORE_MS):
                return True
        except OSError:
            return False
