"""`Line`, the interface for passing messages between two processes, and `Channel`, which does so over a socket."""

import select
import socket
import struct
import threading
from collections.abc import Iterable
from typing import Any, Protocol

from runtime.executor.processes.records import Decoder, encode


class Line(Protocol):
    """One end of an ordered stream of messages. Any thread may send, and one receives."""

    def fileno(self) -> int:
        """A descriptor that is readable when `receive` should be called."""

    def send(self, record: object) -> None:
        self.send_encoded(encode(record))

    def send_encoded(self, data: bytes) -> None:
        """Sends what `encode` gave, so that a message to several processes is encoded once."""

    def receive(self) -> list[Any]:
        """The messages that have arrived, without waiting for any."""


def readable(sources: Iterable[Any], timeout: float | None = None) -> set[int]:
    """The descriptors that have something to read. `select.select` fails in a host with over 1,024 files open."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return {fd for fd, _ in poll.poll(None if timeout is None else timeout * 1000)}


class PeerGone(ConnectionError):
    """The process at the other end has ended."""


class Channel(Line):
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._decoder = Decoder()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def limit_sends(self, limit: float) -> None:
        """Makes a send to a peer that has stopped reading fail after `limit` seconds."""
        seconds, microseconds = divmod(int(limit * 1e6), 10**6)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", seconds, microseconds))

    def send_encoded(self, data: bytes) -> None:
        try:
            with self._sending:
                self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise PeerGone(str(error)) from error

    def _fill(self, flags: int = 0) -> None:
        try:
            data = self.socket.recv(1 << 20, flags)
        except BlockingIOError:
            return
        except OSError as error:
            raise PeerGone(str(error)) from error
        if not data:
            raise PeerGone("the connection closed")
        self._decoder.feed(data)

    def next(self) -> Any:
        """Waits for one message."""
        while (record := next(self._decoder, None)) is None:
            self._fill()
        return record

    def receive(self) -> list[Any]:
        if not (records := list(self._decoder)):  # `next` may have read ahead.
            self._fill(socket.MSG_DONTWAIT)
        return records or list(self._decoder)

    def close(self) -> None:
        self.socket.close()
