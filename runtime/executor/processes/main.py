"""What a supervised process runs: `python -m runtime.executor.processes.main CHANNEL_FD NAME`. The name is for `ps`."""

import logging
import os
import pkgutil
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from runtime.errors import GaveUp, first_line
from runtime.executor.processes import watchdog
from runtime.executor.processes.channel import Channel, PeerGone
from runtime.executor.processes.control import Alive, Failed, Greeting, Logged, Stop
from runtime.executor.processes.mailbox import Doorbell, Mailbox
from runtime.garbage import collect_garbage_rarely, no_collection

_STOP_SECONDS = 60


class _ToSupervisor(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.INFO)
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(PeerGone):
            self._channel.send(Logged(record.levelno, record.getMessage()))


def _report_and_exit(channel: Channel, error: BaseException | None) -> NoReturn:
    """Tells the supervisor of a failure and exits. Nothing needs cleaning up: this process's children end with it."""
    # torch raises RuntimeError when a peer has died, which the supervisor reports better than a traceback would.
    if not isinstance(error, ValueError | RuntimeError | OSError):
        traceback.print_exception(error)
    text = first_line(error) if error else "a thread ended"
    with suppress(PeerGone):
        channel.send(Failed(text, isinstance(error, ValueError), isinstance(error, GaveUp)))
    time.sleep(1)  # If the cause is only that a peer was stopped first, this process's own `Stop` is about to come.
    os._exit(1)


def in_background(body: Callable[[], object]) -> None:
    """Runs `body` on a daemon thread. In a supervised process, any thread's failure ends the process."""
    threading.Thread(target=body, daemon=True).start()


class _Drained:
    """A channel that a thread keeps reading, so its sender never finds it full and its loss ends a busy process."""

    def __init__(self, channel: Channel) -> None:
        self.send, self.send_encoded = channel.send, channel.send_encoded
        self._records: deque[Any] = deque()
        self._bell = Doorbell()
        in_background(lambda: self._drain(channel))

    def _drain(self, channel: Channel) -> None:
        record = None
        while not isinstance(record, Stop):
            self._records.append(record := channel.next())
            self._bell.ring()
        time.sleep(_STOP_SECONDS)
        raise TimeoutError("it was told to stop, and has not")

    def fileno(self) -> int:
        return self._bell.fileno()

    def receive(self) -> list[Any]:
        self._bell.clear()
        return [self._records.popleft() for _ in range(len(self._records))]


def serve(channel: Channel) -> NoReturn:
    """Becomes what the supervisor at the other end asks for, and exits when that returns."""
    threading.excepthook = lambda failure: _report_and_exit(channel, failure.exc_value)
    logger = logging.getLogger("runtime")
    logger.addHandler(_ToSupervisor(channel))
    logger.propagate = False
    logging.getLogger("runtime.executor").setLevel(logging.INFO)  # A first start must say why it is slow.
    try:
        greeting: Greeting = channel.next()
        in_background(lambda: watchdog.watch(lambda: channel.send(Alive()), greeting.beat_seconds))
        with no_collection():  # Garbage collection would take a quarter of the time of importing torch.
            entry = pkgutil.resolve_name(greeting.entry)  # Importing the entry also registers its messages.
            collect_garbage_rarely()
        argument = channel.next()
        entry(Mailbox(greeting.mailbox) if greeting.mailbox else _Drained(channel), argument)
    except Exception as error:
        _report_and_exit(channel, error)
    os._exit(0)


if __name__ == "__main__":
    serve(Channel(socket.socket(fileno=int(sys.argv[1]))))
