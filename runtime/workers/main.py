"""A worker's entry point: `python -m runtime.workers.main MODULE:FUNCTION CHANNEL_FD LIFELINE_FD`."""

import os
import pkgutil
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from runtime.errors import EngineError, first_line
from runtime.workers.channel import Channel, PeerGone


def reporting_failure(channel: Channel, body: Callable[[], object]) -> NoReturn:
    """Runs `body` on any thread, and ends the process with it. Its memory needs no other cleaning up."""
    try:
        body()
    except Exception as error:
        if not isinstance(error, ValueError | EngineError | PeerGone):
            traceback.print_exc()
        with suppress(PeerGone):
            channel.send("failed", isinstance(error, ValueError), first_line(error))
        os._exit(1)
    os._exit(0)


def _exit_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def main() -> None:
    entry, channel_fd, lifeline = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    threading.Thread(target=_exit_with_parent, args=(lifeline,), daemon=True).start()
    channel = Channel(socket.socket(fileno=channel_fd))

    def run() -> None:
        (settings,) = channel.receive()
        pkgutil.resolve_name(entry)(channel, settings)

    reporting_failure(channel, run)


if __name__ == "__main__":
    main()
