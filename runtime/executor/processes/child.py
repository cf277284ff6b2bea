"""One supervised process: a new interpreter on this machine, or one that torchrun started."""

import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from runtime.executor.processes.channel import Channel, Line, PeerGone
from runtime.executor.processes.control import Greeting
from runtime.executor.processes.mailbox import Mailbox
from runtime.executor.processes.records import encode
from runtime.executor.processes.watchdog import patience

_EXIT_SECONDS = 5
_lifelines: set[int] = set()  # A lifeline is the writing end of a pipe. When it closes, the kernel kills one child.


def _close_lifeline(lifeline: int) -> None:
    _lifelines.remove(lifeline)
    os.close(lifeline)


def _drop_lifelines() -> None:
    """Closes the lifelines in a forked process, whose copies of them would keep the children alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_drop_lifelines)


def python_executable() -> str:
    """The interpreter to start children with. In a program that embeds Python, sys.executable can be that program."""
    if Path(sys.executable or "").name.startswith("python"):
        return sys.executable
    return str(Path(sys.exec_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}"))


def share_of_cores(threads: int, processes: int) -> dict[str, str]:
    """The environment for one of `processes` that compute at the same time on `threads` cores."""
    return {"OMP_NUM_THREADS": str(max(1, threads // processes))}


class Member:
    """A supervised process. This base class is one that torchrun started, which is reached only by its channel."""

    def __init__(
        self, name: str, channel: Channel, entry: str, argument: object, mailbox: Mailbox | None = None
    ) -> None:
        """`entry` is a "module:function", which the process calls with its line and `argument`."""
        self.name = name
        self.channel = channel
        self.mailbox = mailbox
        self.line: Line = mailbox or channel
        self.silent_seconds = 0.0
        self.serving = False  # whether the process has sent a message of its own, which shows that its imports are over
        channel.limit_sends(patience())
        with suppress(PeerGone):  # The first read reports the loss.
            channel.send(Greeting(entry, mailbox.fds if mailbox else None, patience() / 4))
            channel.send(argument)

    def send(self, record: object) -> None:
        self.send_encoded(encode(record))

    def send_encoded(self, data: bytes) -> None:
        try:
            self.line.send_encoded(data)
        except PeerGone:  # Half a message may have gone. The next read reports the loss, after any `Failed`.
            with suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_RDWR)

    def killed(self) -> bool:
        return False

    def cause_of_death(self) -> str:
        return "was lost: its process or its machine has gone"

    def wait_for_exit(self) -> None:
        """Waits a short while for the process to exit after a `Stop`."""

    def close(self) -> None:
        self.channel.close()


def _signal_name(number: int) -> str:
    with suppress(ValueError):  # Most real-time signals have no name.
        return signal.Signals(number).name
    return f"signal {number}"


def _has_ended(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def _end(process: subprocess.Popen[bytes], lifeline: int, channel: Channel, owner: int) -> None:
    if os.getpid() != owner:  # A fork of the owner is exiting.
        return
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    process.kill()
    process.wait()
    _close_lifeline(lifeline)
    channel.close()
    deadline = time.monotonic() + _EXIT_SECONDS
    while not all(map(_has_ended, descendants)) and time.monotonic() < deadline:  # Their own lifelines end them.
        time.sleep(0.002)


class Child(Member):
    """A new interpreter on this machine, which imports no user script, gets no Ctrl-C, and dies with its parent."""

    def __init__(
        self, name: str, entry: str, argument: object, fds: Collection[int] = (), env: Mapping[str, str] = {}
    ) -> None:
        """The child inherits `fds` under their numbers. Its mailbox is new, so a dead child's results never arrive."""
        mailbox = Mailbox()
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()  # The lifeline closes when this process ends, however it ends.
        _lifelines.add(lifeline)
        paths = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)])
        try:
            self.process = subprocess.Popen(
                [python_executable(), "-P", "-m", "runtime.executor.processes.main", str(theirs.fileno()), name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), watched, *mailbox.fds, *fds],
                env={**os.environ, "PYTHONPATH": paths, **env},
                start_new_session=True,
            )
            # The kernel then kills the child when the lifeline closes, even if it is stopped or stuck.
            fcntl.fcntl(watched, fcntl.F_SETOWN, self.process.pid)
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        except BaseException:
            _close_lifeline(lifeline)
            ours.close()
            raise
        finally:
            theirs.close()
            os.close(watched)
        channel = Channel(ours)
        self._end = weakref.finalize(self, _end, self.process, lifeline, channel, os.getpid())
        super().__init__(name, channel, entry, argument, mailbox)

    def killed(self) -> bool:
        return (self.process.poll() or 0) < 0

    def cause_of_death(self) -> str:
        try:
            status = self.process.wait(2)
        except subprocess.TimeoutExpired:
            return "stopped answering"
        return f"was killed by {_signal_name(-status)}" if status < 0 else f"exited with status {status}"

    def wait_for_exit(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)

    def close(self) -> None:
        self._end()
