"""A `Line` in shared memory: a ring buffer each way, a doorbell each, and a status row that only the child writes."""

import os
import threading
import weakref
from contextlib import suppress
from typing import Any

from runtime.executor.processes import _ipc  # type: ignore[attr-defined]
from runtime.executor.processes.channel import Line
from runtime.executor.processes.records import Decoder
from runtime.paged_kv.shared import SharedMemory

RING_BYTES = 1 << 20


class Doorbell:
    """An eventfd that wakes whoever polls it. It carries no data, so any number of rings may merge into one."""

    def __init__(self, fd: int | None = None) -> None:
        self._fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) if fd is None else fd
        weakref.finalize(self, os.close, self._fd)

    def fileno(self) -> int:
        return self._fd

    def ring(self) -> None:
        os.eventfd_write(self._fd, 1)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._fd)


class Mailbox(Line):
    """One end of a mailbox. Messages may be longer than the ring."""

    def __init__(self, fds: list[int] | None = None) -> None:
        """The parent's end makes the mailbox; the child's is opened from that one's `fds`."""
        memory_fd, *bell_fds = fds or (None, None, None)
        self._memory = memory = SharedMemory(2 * RING_BYTES + _ipc.STATUS_ROW_BYTES, memory_fd)
        bells = [Doorbell(fd) for fd in bell_fds]
        rings = [_ipc.Ring(memory.address + offset, RING_BYTES) for offset in (0, RING_BYTES)]
        self.fds = [memory.fd, *(bell.fileno() for bell in bells)]
        if fds:  # The child reads the ring that the parent writes, and waits on the bell that the parent rings.
            rings.reverse()
            bells.reverse()
        self._outgoing, self._incoming = rings
        self._their_bell, self._bell = bells
        self._status = memory.address + 2 * RING_BYTES
        self._decoder = Decoder()
        self._unsent = bytearray()
        self._sending = threading.Lock()

    def fileno(self) -> int:
        """A descriptor that is readable when messages have come, or a full ring has room again."""
        return self._bell.fileno()

    def send_encoded(self, data: bytes) -> None:
        """Sends without blocking. What a full ring refuses waits here until the reader has made room."""
        with self._sending:
            self._unsent += data
            written = self._outgoing.write(self._unsent)
            del self._unsent[:written]
        self._their_bell.ring()

    def receive(self) -> list[Any]:
        self._bell.clear()
        with self._sending:
            held_back = bool(self._unsent)
        if held_back:
            self.send_encoded(b"")
        data, wake_producer = self._incoming.read()
        if wake_producer:
            self._their_bell.ring()
        self._decoder.feed(data)
        return list(self._decoder)

    def publish(self, *fields: int) -> None:
        _ipc.publish(self._status, fields)

    def status(self) -> tuple[int, list[int]]:
        """The status row's sequence number, which is -1 if it was read halfway through a write, and its fields."""
        return _ipc.snapshot(self._status)
