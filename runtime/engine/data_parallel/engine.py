"""The engine for `data_parallel_size`: routes sequences to replicas, each a process with a whole engine of its own."""

import itertools
import math
from collections import abc, deque
from dataclasses import fields

from runtime.engine.data_parallel.messages import Drop, Progress, Ready, Take
from runtime.engine.data_parallel.router import Replica, Router
from runtime.engine.protocol import EngineStats
from runtime.engine.trace import Trace
from runtime.errors import EngineError
from runtime.executor.commands import LoadedInPlace, LoadInPlace
from runtime.executor.processes.supervisor import Lost, Supervisor
from runtime.sequences.sequence import Sequence

_LONGEST_WAIT = 0.02  # a step returns this often, so that its caller can add and abort requests
_COUNTS = [count.name for count in fields(EngineStats)]


class ReplicaEngine:
    def __init__(self, supervisor: Supervisor, block_size: int, prefix_caching: bool, trace: Trace) -> None:
        """The supervisor has a team for each replica. This waits until they have loaded."""
        self._supervisor = supervisor
        self._teams = list(supervisor.teams)
        self._trace = trace
        ready = [self._wait_until_ready(index) for index in range(len(self._teams))]
        self.capacity = min(each.capacity for each in ready)
        self.concurrency = sum(each.concurrency for each in ready)
        self.description = f"{len(ready)} replicas, the first with {ready[0].description}"
        # The spare seats keep a replica full while the news of an ending is on its way here.
        replicas = [
            Replica(index, math.ceil(each.concurrency * 9 / 8), each.capacity // block_size)
            for index, each in enumerate(ready)
        ]
        self.router = Router(replicas, block_size, prefix_caching)
        self.stats = EngineStats()
        self._counted = [EngineStats() for _ in replicas]  # of each present process, already in `stats`
        self._kv_usages = [0.0 for _ in replicas]  # as each last said
        self._unread: list[deque[Progress]] = [deque() for _ in replicas]
        self._numbers: dict[Sequence, int] = {}  # a new one for each placing, so that late news is told apart
        self._sequences: dict[int, Sequence] = {}
        self._renewing: set[Replica] = set()
        self._next_number = itertools.count()

    def _wait_until_ready(self, index: int) -> Ready:
        while not (news := self._teams[index].take_news()):
            self._supervisor.wait(None)
        if lost := next((record for _, record in news if isinstance(record, Lost)), None):
            raise EngineError(lost.cause)
        return news[0][1]

    @property
    def kv_usage(self) -> float:
        busy = (self._kv_usages[replica.index] for replica in self.router.replicas if replica.work)
        return sum(busy) / len(self._kv_usages)

    def add(self, sequence: Sequence) -> None:
        self.router.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if replica := self.router.remove(sequence):
            self._send(replica, Drop(self._forget(sequence)))

    def _forget(self, sequence: Sequence) -> int:
        del self._sequences[number := self._numbers.pop(sequence)]
        return number

    def _send(self, replica: Replica, record: Take | Drop | LoadInPlace) -> None:
        self._teams[replica.index].members[0].send(record)

    def _place(self) -> None:
        for sequence, replica in self.router.place():
            self._numbers[sequence] = number = next(self._next_number)
            self._sequences[number] = sequence
            self._send(replica, Take.of(number, sequence))

    def step(self) -> list[Sequence]:
        """Takes one step's news from each replica, so that a stop string is seen in the round that made it."""
        self._place()
        self._supervisor.wait(0 if any(self._unread) else _LONGEST_WAIT)
        advanced = []
        self._take_news()
        for replica, unread in zip(self.router.replicas, self._unread, strict=True):
            if unread:
                advanced += self._apply(replica, unread.popleft())
        return advanced

    def _take_news(self) -> None:
        for replica, team, unread in zip(self.router.replicas, self._teams, self._unread, strict=True):
            for _, record in team.take_news():
                if isinstance(record, Progress):
                    unread.append(record)
                elif isinstance(record, Lost):
                    self._lose(replica)
                elif isinstance(record, LoadedInPlace):
                    self._renewing.remove(replica)
                else:
                    replica.up = True

    def renew(self, changed: abc.Sequence[str]) -> None:
        self._take_news()
        for replica in self.router.replicas:
            replica.prefixes.clear()
            self._renewing.add(replica)
            self._send(replica, LoadInPlace(changed))
        while self._renewing:
            self._supervisor.wait(None)
            self._take_news()

    def _lose(self, replica: Replica) -> None:
        for sequence in replica.work:
            self._forget(sequence)
        self.router.lose(replica)
        self._renewing.discard(replica)  # its replacement loads the new weights
        self._unread[replica.index].clear()
        self._counted[replica.index] = EngineStats()
        self.stats.worker_restarts += 1

    def _apply(self, replica: Replica, progress: Progress) -> list[Sequence]:
        before = self._counted[replica.index]
        self._counted[replica.index] = progress.stats
        self._kv_usages[replica.index] = progress.kv_usage
        for name in _COUNTS:
            gained = getattr(progress.stats, name) - getattr(before, name)
            gained = gained / len(self._teams) if name == "busy_s" else gained
            setattr(self.stats, name, getattr(self.stats, name) + gained)
        for track, name, start, seconds, details in progress.spans:
            self._trace.span(f"replica {replica.index} {track}", name, start, seconds, **details)
        advanced = []
        for update in progress.updates:
            if (sequence := self._sequences.get(update.number)) is None:  # it has been dropped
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
