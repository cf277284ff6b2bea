"""The executor for ranks in other processes: stages × shards, on this machine or on torchrun's."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from runtime.errors import EngineError
from runtime.executor.commands import (
    Command,
    CopiedKV,
    Draft,
    Drafted,
    Event,
    Features,
    Loaded,
    LoadedInPlace,
    LoadInPlace,
    MasksFor,
    Ran,
    ReadFeatures,
    Span,
)
from runtime.executor.processes import torchrun
from runtime.executor.processes.child import Child, Member
from runtime.executor.processes.records import encode
from runtime.executor.processes.supervisor import Lost, Supervisor
from runtime.executor.remote import RemoteMember
from runtime.executor.spec import ExecutorSpec, RankPlacement, RankSpec
from runtime.paged_kv.shared import SharedMemory, memory_file

ENTRY = "runtime.executor.rank_process:serve"
Answer = TypeVar("Answer", Drafted, Features)


def _on_this_clock(ran: Ran) -> Ran:
    """Moves an answer from another machine onto this one's clock, as if its work had ended as it arrived."""
    offset = time.monotonic() - ran.seconds - ran.started
    swaps = [copied._replace(started=copied.started + offset) for copied in ran.swaps]
    return ran._replace(started=ran.started + offset, swaps=swaps)


def _spans_of(answer: Ran | CopiedKV) -> list[Span]:
    """All that one shard's answer says of its time. The engine knows which way each copy went."""
    if isinstance(answer, CopiedKV):
        return [Span("copy", answer.started, answer.seconds)]
    copies = [span for swap in answer.swaps for span in _spans_of(swap)]
    return [*copies, Span("forward", answer.started, answer.seconds), *answer.spans]


class RankExecutor:
    """Starts its ranks without waiting, so that several executors can load together. Call `wait_until_loaded` next."""

    asynchronous = True

    def __init__(
        self,
        spec: ExecutorSpec,
        placements: Sequence[RankPlacement],
        supervisor: Supervisor,
        env: Mapping[str, str],
        name: str | None = None,
        torchrun_ranks: Sequence[int] = (),
        host_memories: Sequence[SharedMemory] = (),
    ) -> None:
        """The first of `torchrun_ranks` is this process, whose rank runs in a child.

        `host_memories` has a host store for each rank, if they are shared with other executors.
        """
        self.spec = spec
        self.stages = spec.stages
        self._placements = placements
        self._supervisor = supervisor
        self._env = env
        self._name = name
        self._torchrun_ranks = torchrun_ranks
        self._host_memories = host_memories
        self._loaded_ranks: dict[int, Loaded] = {}
        # The answers that some shards have given so far: by type, ticket and stage, and then by rank.
        self._answers: dict[tuple[type, int, int], dict[int, Ran | CopiedKV]] = defaultdict(dict)
        self._status = 0  # the sequence number of the last status row that was read
        self._loading_in_place = 0  # how many ranks have yet to answer a `LoadInPlace`
        self._events: list[Event] = []  # the events that have not been collected yet
        self.team = supervisor.add(self._start_under_torchrun if torchrun_ranks else self._start_here)

    def _name_of(self, rank: int) -> str:
        if self._name and len(self._placements) == 1:
            return self._name
        return f"rank {rank}" + (f" of {self._name}" if self._name else "")

    def _start_here(self) -> Iterator[Member]:
        with open(memory_file(), "rb") as store:  # Replacing a rank must not depend on TMPDIR.
            for placement in self._placements:
                host_fd = self._host_memories[placement.rank].fd if self._host_memories else None
                host_fds = [fd for fd in (host_fd, placement.target_host_fd) if fd is not None]
                fds = [store.fileno(), *host_fds, *self.spec.fds]
                rank_spec = RankSpec(self.spec, placement._replace(store_fd=store.fileno(), host_fd=host_fd))
                yield Child(self._name_of(placement.rank), ENTRY, rank_spec, fds, self._env)

    def _start_under_torchrun(self) -> Iterator[Member]:
        first, *others = self._torchrun_ranks
        rank_specs = [
            RankSpec(self.spec, placement._replace(store_name=f"ranks from {first}")) for placement in self._placements
        ]
        yield Child(self._name_of(0), ENTRY, rank_specs[0], self.spec.fds)
        for rank, channel in sorted(torchrun.invite(others).items()):
            yield RemoteMember(self._name_of(rank - first), channel, ENTRY, rank_specs[rank - first], self.spec.model)

    def wait_until_loaded(self) -> None:
        (event, *_) = self.collect()
        if isinstance(event, Lost):
            raise EngineError(event.cause)
        assert isinstance(event, Loaded)
        self.loaded = event
        self.spec = replace(self.spec, kv_tokens=event.kv_tokens)  # A replacement must have the same blocks.

    def submit(self, command: Command) -> None:
        if self._is_lost:
            return
        data = encode(command)
        members = self.team.members
        if isinstance(command, Draft):
            members = members[:1]
        elif isinstance(command, MasksFor):  # Only the last stage samples.
            members = members[-self.spec.shards :]
        for member in members:
            member.send_encoded(data)

    @property
    def _is_lost(self) -> bool:
        """Whether the engine has yet to hear of a loss."""
        return bool(self._events) and isinstance(self._events[0], Lost)

    def draft(self, command: Draft) -> Drafted | None:
        # The drafter is on rank 0, so a head's features must be fetched from any other rank that makes them.
        if (rank := self.spec.features_rank) and not self._is_lost:
            self.team.members[rank].send(ReadFeatures(command.drafting.feature_slots))
            if (features := self._wait_for(Features)) is None:
                return None
            command = command._replace(drafting=command.drafting._replace(features=features.data))
        self.submit(command)
        return self._wait_for(Drafted)

    def _wait_for(self, kind: type[Answer]) -> Answer | None:
        """The next event of that kind, ahead of any others. None if the ranks were lost."""
        while True:
            self._take_news()
            if self._is_lost:
                return None
            if answer := next((event for event in self._events if isinstance(event, kind)), None):
                self._events.remove(answer)
                return answer
            self._supervisor.wait(None)

    def begin_load_in_place(self, command: LoadInPlace) -> None:
        """Sends the command even to a replacement that the engine has not heard of, which may have read old values."""
        self._take_news()
        self._loading_in_place = len(self.team.members)
        for member in self.team.members:
            member.send(command)

    def wait_for_load_in_place(self) -> None:
        self._take_news()
        while self._loading_in_place:
            self._supervisor.wait(None)
            self._take_news()

    def load_in_place(self, command: LoadInPlace) -> None:
        self.begin_load_in_place(command)
        self.wait_for_load_in_place()

    def collect(self, wait: bool = True) -> list[Event]:
        if not wait:
            self._supervisor.wait(0)
        while not (events := self.events()) and wait:
            self._supervisor.wait(None)
        return events

    def events(self, one_run: bool = False) -> list[Event]:
        """The events that have come. With `one_run`, those from a second `Ran` on are kept for the next call."""
        self._take_news()
        events = self._events
        runs = [index for index, event in enumerate(events) if isinstance(event, Ran)] if one_run else []
        end = runs[1] if len(runs) > 1 else len(events)
        self._events = events[end:]
        return events[:end]

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def _take_news(self) -> None:
        """Turns the ranks' messages into events. An answer counts once every rank that was asked has given it.

        A `Lost` drops earlier events, or the engine would build on them and send the replacement impossible work.
        """
        events = self._events
        for rank, record in self.team.take_news():
            if isinstance(record, Lost):
                self._loaded_ranks.clear()
                self._answers.clear()
                self._status = self._loading_in_place = 0
                events[:] = [*(each for each in events if isinstance(each, Lost)), record]
            elif isinstance(record, Loaded):
                self._loaded_ranks[rank] = record
                if len(self._loaded_ranks) == self.spec.ranks:
                    events.append(self._loaded_ranks[0])
            elif isinstance(record, LoadedInPlace):
                self._loading_in_place -= 1
            elif isinstance(record, Drafted | Features):  # Only one rank was asked.
                events.append(record)
            elif answer := self._combine(rank, record):
                events.append(answer)

    def _combine(self, rank: int, answer: Ran | CopiedKV) -> Ran | CopiedKV | None:
        """Returns a stage's answer once all its shards have given theirs. The first shard's has the results."""
        if isinstance(answer, Ran) and not isinstance(self.team.members[rank], Child):
            answer = _on_this_clock(answer)
        if self.spec.shards == 1:
            return answer
        key = type(answer), answer.ticket, rank // self.spec.shards
        answers = self._answers[key]
        answers[rank] = answer
        if len(answers) < self.spec.shards:
            return None
        del self._answers[key]
        first, *others = (answers[each] for each in sorted(answers))
        if self.spec.traced:
            spans = [span._replace(shard=shard) for shard, each in enumerate(others, 1) for span in _spans_of(each)]
            first = first._replace(spans=[*first.spans, *spans])
        return first._replace(dma_restarts=sum(each.dma_restarts for each in answers.values()))

    def newly_started(self) -> tuple[int, float] | None:
        """The ticket and the start of the run that the first rank's status row shows, if it is new."""
        mailbox = self.team.members[0].mailbox
        assert mailbox is not None
        status, (ticket, started, *_) = mailbox.status()
        if status <= self._status:
            return None
        self._status = status
        return ticket, started / 1e9

    def close(self) -> None:
        """Stops these ranks, and those of every other executor with the same supervisor."""
        self._supervisor.close()
