"""Messages of plain values over a stream socket. Nothing is pickled."""

import select
import socket
import threading
from collections.abc import Iterable
from typing import Any

import msgpack


def readable(sources: Iterable[Any], timeout: float | None = None) -> set[int]:
    """The descriptors that have something to read. `select.select` fails in a host with over 1,024 files open."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return {fd for fd, _ in poll.poll(None if timeout is None else timeout * 1000)}


class PeerGone(ConnectionError):
    """The process at the other end has ended."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unpacker = msgpack.Unpacker(max_buffer_size=2**30, strict_map_key=False)
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, *message: Any) -> None:
        try:
            with self._sending:
                self.socket.sendall(msgpack.packb(message), socket.MSG_NOSIGNAL)
        except OSError as error:
            raise PeerGone(str(error)) from error

    def _fill(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except OSError as error:
            raise PeerGone(str(error)) from error
        if not data:
            raise PeerGone("the connection closed")
        self._unpacker.feed(data)

    def receive(self) -> list[Any]:
        """Waits for the next message."""
        while (message := next(self._unpacker, None)) is None:
            self._fill()
        return message

    def available(self) -> list[list[Any]]:
        """The messages that have arrived. Call it when the socket is readable."""
        self._fill()
        return list(self._unpacker)

    def close(self) -> None:
        self.socket.close()
