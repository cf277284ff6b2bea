"""Messages of plain values over a stream socket. Nothing is pickled."""

import os
import select
import socket
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgpack


def worker_timeout() -> float:
    """The seconds of silence after which a worker that owes work is taken to have hung."""
    text = os.environ.get("OUTRIDER_WORKER_TIMEOUT_S", "60")
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise ValueError(f"OUTRIDER_WORKER_TIMEOUT_S must be a number of seconds, up to a million, not {text!r}")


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

    def limit_sends(self) -> None:
        """A send to a peer that has stopped reading then fails, and does not block for ever."""
        seconds, microseconds = divmod(int(worker_timeout() * 1e6), 10**6)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", seconds, microseconds))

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
