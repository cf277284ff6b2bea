"""The engine for `data_parallel_size`: routes sequences to replicas, each a process with a whole engine of its own."""

import itertools
import math
from collections import abc, deque
from dataclasses import dataclass, field, fields

from runtime.engine.data_parallel.messages import AddSequence, Progress, Ready, RemoveSequence
from runtime.engine.data_parallel.router import Replica, Router
from runtime.engine.protocol import LONGEST_WAIT, EngineStats
from runtime.engine.trace import Trace
from runtime.executor.commands import LoadedInPlace, LoadInPlace
from runtime.executor.processes.supervisor import Lost, Supervisor, Team, raise_if_lost
from runtime.sequences.sequence import Sequence

_COUNTS = [count.name for count in fields(EngineStats)]
_AVERAGED_COUNTS = ("busy_s", "host_delay_s")  # The other counts are summed over the replicas.
_NO_PROGRESS = Progress((), EngineStats(), (), 0.0)


@dataclass
class _Inbox:
    """What one replica's present process has reported."""

    unread: deque[Progress] = field(default_factory=deque)
    last_read: Progress = _NO_PROGRESS
    is_renewing: bool = False


class ReplicaEngine:
    def __init__(self, supervisor: Supervisor, block_size: int, prefix_caching: bool, trace: Trace) -> None:
        """The supervisor has a team for each replica. This waits until they have loaded."""
        self._supervisor = supervisor
        self._teams = list(supervisor.teams)
        self._trace = trace
        ready = [self._wait_until_ready(team) for team in self._teams]
        self.capacity = min(each.capacity for each in ready)
        self.kv_tokens = sum(each.kv_tokens for each in ready)
        self.concurrency = sum(each.concurrency for each in ready)
        self.description = f"{len(ready)} replicas, the first with {ready[0].description}"
        # An eighth more slots keep a replica full while the news that a sequence has ended is on its way here.
        replicas = [
            Replica(index, math.ceil(each.concurrency * 9 / 8), each.kv_tokens // block_size)
            for index, each in enumerate(ready)
        ]
        self.router = Router(replicas, block_size, prefix_caching)
        self.waiting = self.router.waiting
        self.stats = EngineStats()
        self._inboxes = {replica: _Inbox() for replica in replicas}
        self._ids: dict[Sequence, int] = {}  # A sequence gets a new id in each replica, so late updates are told apart.
        self._sequences: dict[int, Sequence] = {}
        self._new_ids = itertools.count()

    def _wait_until_ready(self, team: Team) -> Ready:
        while not (news := team.take_news()):
            self._supervisor.wait(None)
        raise_if_lost(record for _, record in news)
        return news[0][1]

    @property
    def kv_usage(self) -> float:
        usages = [inbox.last_read.kv_usage for replica, inbox in self._inboxes.items() if replica.work]
        return sum(usages) / len(self._teams)

    def add(self, sequence: Sequence) -> None:
        self.router.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if replica := self.router.remove(sequence):
            self._send(replica, RemoveSequence(self._ids[sequence]))
            self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        del self._sequences[self._ids.pop(sequence)]

    def _send(self, replica: Replica, record: AddSequence | RemoveSequence | LoadInPlace) -> None:
        self._teams[replica.index].members[0].send(record)

    def step(self) -> list[Sequence]:
        """Applies at most one step of each replica, so that a stop string is seen in the round that made it."""
        for sequence, replica in self.router.place():
            self._ids[sequence] = new_id = next(self._new_ids)
            self._sequences[new_id] = sequence
            self._send(replica, AddSequence.of(new_id, sequence))
        is_behind = any(inbox.unread for inbox in self._inboxes.values())
        self._receive(0 if is_behind else LONGEST_WAIT)
        advanced = []
        for replica, inbox in self._inboxes.items():
            if inbox.unread:
                advanced += self._read(replica, inbox)
        return advanced

    def _receive(self, timeout: float | None) -> None:
        self._supervisor.wait(timeout)
        for replica, team in zip(self.router.replicas, self._teams, strict=True):
            for _, record in team.take_news():
                if isinstance(record, Progress):
                    self._inboxes[replica].unread.append(record)
                elif isinstance(record, Lost):
                    self._lose(replica)
                elif isinstance(record, LoadedInPlace):
                    self._inboxes[replica].is_renewing = False
                else:  # A replacement is ready.
                    replica.up = True

    def renew(self, changed: abc.Sequence[str]) -> None:
        self._receive(0)
        for replica, inbox in self._inboxes.items():
            replica.prefixes.clear()
            inbox.is_renewing = True
            self._send(replica, LoadInPlace(changed))
        while any(inbox.is_renewing for inbox in self._inboxes.values()):
            self._receive(None)

    def _lose(self, replica: Replica) -> None:
        for sequence in replica.work:
            self._forget(sequence)
        self.router.lose(replica)
        self._inboxes[replica] = _Inbox()  # The replacement loads any new weights as it starts.
        self.stats.worker_restarts += 1

    def _read(self, replica: Replica, inbox: _Inbox) -> list[Sequence]:
        """Applies a replica's oldest unread step, and returns the sequences that it advanced."""
        progress = inbox.unread.popleft()
        for name in _COUNTS:
            gained = getattr(progress.stats, name) - getattr(inbox.last_read.stats, name)
            if name in _AVERAGED_COUNTS:
                gained /= len(self._teams)
            setattr(self.stats, name, getattr(self.stats, name) + gained)
        inbox.last_read = progress
        for track, name, start, seconds, details in progress.spans:
            self._trace.span(f"replica {replica.index} {track}", name, start, seconds, **details)
        advanced = []
        for update in progress.updates:
            if (sequence := self._sequences.get(update.id)) is None:  # The sequence has been removed.
                continue
            update.apply(sequence)
            advanced.append(sequence)
            if sequence.finish_reason:
                self.router.remove(sequence)
                self._forget(sequence)
            else:
                self.router.advanced(sequence)
        return advanced

    def close(self) -> None:
        self._supervisor.close()
