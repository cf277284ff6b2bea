"""Starts a worker as a new interpreter. It never imports the caller's script, and never outlives the caller."""

import os
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from runtime.errors import EngineError
from runtime.workers.channel import Channel, PeerGone

START_SECONDS = 1800  # for a worker to load


def python_executable() -> str:
    """In a program that embeds Python, sys.executable can be that program."""
    if Path(sys.executable or "").name.startswith("python"):
        return sys.executable
    return str(Path(sys.exec_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}"))


def share_of_cores(threads: int, workers: int) -> dict[str, str]:
    """The environment for one of `workers` that compute at the same time on `threads` cores."""
    return {"OMP_NUM_THREADS": str(max(1, threads // workers))}


def raise_reported(name: str, message: list[Any]) -> NoReturn:
    """Raises what a worker sent as ("failed", whether the input was at fault, text)."""
    raise ValueError(message[2]) if message[1] else EngineError(f"{name} failed: {message[2]}")


def _end(process: subprocess.Popen[bytes], lifeline: int, channel: Channel, owner: int, own_group: bool) -> None:
    if os.getpid() != owner:  # a fork of the caller is exiting
        return
    with suppress(ProcessLookupError):
        (os.killpg if own_group else os.kill)(process.pid, signal.SIGKILL)
    process.wait()
    os.close(lifeline)
    channel.close()


class Worker:
    """A process that runs `entry`, a "module:function" that takes its channel and then `settings`."""

    def __init__(
        self,
        name: str,
        entry: str,
        settings: Any,
        fds: Collection[int] = (),
        env: Mapping[str, str] = {},
        own_group: bool = True,
    ) -> None:
        """`fds` keep their numbers. In its own group it gets no Ctrl-C, and its helpers end with it."""
        self.name = name
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()  # closes when this process ends, however it ends
        paths = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
        try:
            self.process = subprocess.Popen(
                [python_executable(), "-P", "-m", "runtime.workers.main", entry, str(theirs.fileno()), str(watched)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), watched, *fds],
                env={**os.environ, "PYTHONPATH": paths, **env},
                start_new_session=own_group,
            )
        finally:
            theirs.close()
            os.close(watched)
        self.channel = Channel(ours)
        self.close = weakref.finalize(self, _end, self.process, lifeline, self.channel, os.getpid(), own_group)
        self.channel.limit_sends()
        with suppress(PeerGone):  # the first read reports it
            self.channel.send(settings)

    def send(self, *message: Any) -> None:
        try:
            self.channel.send(*message)
        except PeerGone:
            raise EngineError(f"{self.name} {self.cause_of_death()}") from None

    def messages(self) -> list[list[Any]]:
        """Call it when the channel is readable. Raises EngineError, or ValueError for bad input, if it has ended."""
        try:
            messages = self.channel.available()
        except PeerGone:
            raise EngineError(f"{self.name} {self.cause_of_death()}") from None
        for message in messages:
            if message[0] == "failed":
                raise_reported(self.name, message)
        return messages

    def cause_of_death(self) -> str:
        try:
            status = self.process.wait(2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
