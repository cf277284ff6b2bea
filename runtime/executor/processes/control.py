"""The messages between a supervisor and any process that it watches."""

from typing import NamedTuple

from runtime.executor.processes.records import message


@message
class Greeting(NamedTuple):
    """The first message to a process. The second is the argument of its entry."""

    entry: str  # "module:function", which takes a `Line` and that argument
    mailbox: list[int] | None  # the mailbox's descriptors, or None for a process that has only its channel
    beat_seconds: float


@message
class Stop(NamedTuple):
    """The work is over, and the process may exit."""


@message
class Alive(NamedTuple):
    """A heartbeat."""


@message
class Logged(NamedTuple):
    level: int
    text: str


@message
class Failed(NamedTuple):
    """Why a process has failed. A process that knows the cause sends this before it exits."""

    text: str
    bad_input: bool = False
    final: bool = False  # The process has given up on children of its own, so another try would only repeat that.
