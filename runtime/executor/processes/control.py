"""The messages between a supervisor and any process that it watches."""

from typing import NamedTuple

from runtime.executor.processes.records import message


@message
class Greeting(NamedTuple):
    """The first message to a process. The second is the argument of its entry."""

    entry: str  # "module:function", which takes a `Line` and that argument
    mailbox: list[int] | None  # its address. A process on another machine has only its channel
    beat_seconds: float


@message
class Stop(NamedTuple):
    """The work is over, and the process may exit."""


@message
class Alive(NamedTuple):
    pass


@message
class Logged(NamedTuple):
    level: int
    text: str


@message
class Failed(NamedTuple):
    """A process's last words."""

    text: str
    bad_input: bool
    final: bool  # it has given up on children of its own, so another try would only repeat that
