"""Starts, watches and replaces every child process: ranks, pool workers, replicas and DMA processes."""

import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from runtime.errors import EngineError, GaveUp
from runtime.executor.processes.channel import PeerGone, readable
from runtime.executor.processes.child import Child, Member
from runtime.executor.processes.control import Alive, Failed, Logged, Stop
from runtime.executor.processes.watchdog import patience

logger = logging.getLogger(__name__)
MOST_FAILURES, WITHIN_SECONDS = 4, 600
_IMPORT_SECONDS = 60  # A new interpreter may be silent for this long, whatever the timeout.


class Lost(NamedTuple):
    """A team has failed, and all that it held or owed is gone. What is sent from now on goes to its replacement."""

    cause: str


def raise_if_lost(records: Iterable[Any]) -> None:
    """For a wait that cannot go on with a replacement, as at start-up."""
    for record in records:
        if isinstance(record, Lost):
            raise EngineError(record.cause)


class Team:
    """Processes that fail and are replaced together, as ranks must: the others would wait in a collective for ever."""

    def __init__(self, start: Callable[[], Iterable[Member]], replaceable: bool) -> None:
        self._start = start
        self._replaceable = replaceable
        self.members: list[Member] = []
        self._news: list[tuple[int, Any]] = []
        self._failures: deque[float] = deque(maxlen=MOST_FAILURES)
        self.has_served = False

    @property
    def spans_machines(self) -> bool:
        return not all(isinstance(member, Child) for member in self.members)

    def take_news(self) -> list[tuple[int, Any]]:
        """The messages since the last call, in order, each with its member's index. A `Lost` marks each replacement."""
        news, self._news = self._news, []
        return news

    def start(self) -> None:
        for member in self._start():  # Each is kept as it starts, so that a failure halfway leaks none.
            self.members.append(member)

    def report(self, index: int, record: object) -> None:
        self._news.append((index, record))
        self.members[index].serving = True
        self.has_served = self.has_served or all(member.serving for member in self.members)

    def replace(self, failure: Failed) -> None:
        """Kills the team and starts it again, or raises if that is of no use. All are dead before anyone is told."""
        replaceable = self._replaceable and self.has_served and not self.spans_machines and not failure.final
        self.close()
        if not replaceable:
            if failure.bad_input and not self.has_served:
                raise ValueError(failure.text)
            raise GaveUp(failure.text)
        self._failures.append(time.monotonic())
        if len(self._failures) == MOST_FAILURES and self._failures[-1] - self._failures[0] < WITHIN_SECONDS:
            raise GaveUp(f"{failure.text}; it has failed {MOST_FAILURES} times in {WITHIN_SECONDS // 60} minutes")
        logger.warning("warning: %s; starting another", failure.text)
        self._news.append((0, Lost(failure.text)))
        self.start()

    def close(self) -> None:
        while self.members:
            self.members.pop().close()


def _close(teams: list[Team], owner: int) -> None:
    """Ends every team. Unless one has failed, processes that torchrun started get a `Stop` first, and exit with 0."""
    spans_machines = any(team.spans_machines for team in teams)
    has_failed = not all(team.members for team in teams)
    if os.getpid() == owner and spans_machines and not has_failed:
        members = [member for team in teams for member in team.members]
        for member in members:
            member.send(Stop())
        for member in members:
            member.wait_for_exit()
    while teams:
        teams.pop().close()


class Supervisor:
    """Watches teams of processes. It has no thread of its own, and acts only within `wait`."""

    def __init__(self) -> None:
        self.teams: list[Team] = []
        self._patience = patience()
        self._looked = time.monotonic()
        self._owner = os.getpid()

    def add(self, start: Callable[[], Iterable[Member]], replaceable: bool = True) -> Team:
        """`start` makes the team's members, now and after each failure."""
        self.teams.append(team := Team(start, replaceable))
        team.start()
        if team.spans_machines:  # A script may never close its engine.
            weakref.finalize(self, _close, self.teams, self._owner)
        return team

    def wait(self, timeout: float | None, also: Iterable[Any] = ()) -> None:
        """Hands each team the messages that have come from it, and replaces the teams that have failed.

        It returns as soon as anything arrives, on `also` too; and in any case often enough to notice silence.
        """
        longest = self._patience / 4
        members = [member for team in self.teams for member in team.members]
        sources = [*also, *(end for member in members for end in (member.channel, member.line))]
        ready = readable(sources, longest if timeout is None else min(timeout, longest))
        # Time in which nobody looked counts for little: this process may have been suspended with its children.
        before, self._looked = self._looked, time.monotonic()
        watched_seconds = min(self._looked - before, longest)
        for team in self.teams:
            if failure := self._look_at(team, ready, watched_seconds):
                team.replace(failure)

    def _look_at(self, team: Team, ready: set[int], watched_seconds: float) -> Failed | None:
        for index, member in enumerate(team.members):
            speaking = [end for end in dict.fromkeys((member.line, member.channel)) if end.fileno() in ready]
            member.silent_seconds = 0.0 if speaking else member.silent_seconds + watched_seconds
            if member.silent_seconds >= (limit := max(self._patience, 0 if member.serving else _IMPORT_SECONDS)):
                return Failed(f"{member.name} has not answered for {limit:g} s")
            try:
                records = [record for end in speaking for record in end.receive()]
            except PeerGone:
                return Failed(f"{member.name} {member.cause_of_death()}")
            for record in records:
                if isinstance(record, Failed):
                    return self._explain(team, member, record)
                if isinstance(record, Logged):
                    logger.log(record.level, "%s (%s)", record.text, member.name)
                elif not isinstance(record, Alive):
                    team.report(index, record)
        return None

    def _explain(self, team: Team, member: Member, failure: Failed) -> Failed:
        """The failure to report for a team. A killed member comes first, since it makes the others fail too."""
        if failure.bad_input and not team.has_served:
            return failure
        if len(team.members) > 1:  # A killed member's neighbours may be heard before its exit shows.
            time.sleep(0.1)
        if killed := next((other for other in team.members if other.killed()), None):
            return Failed(f"{killed.name} {killed.cause_of_death()}")
        return failure._replace(text=f"{member.name} failed: {failure.text}")

    def close(self) -> None:
        _close(self.teams, self._owner)
