"""The engine for one stage, whole or in shards: plan, draft if that pays, run one forward, verify."""

import itertools
from collections import abc, deque
from typing import NamedTuple

from runtime.engine.masking import forced_tokens_pay, masks_for, needs_masks
from runtime.engine.observer import Observer
from runtime.engine.rounds import Launched, WholeRounds
from runtime.engine.scheduling.scheduler import Scheduler, Work
from runtime.engine.speculator import Choice, Speculator
from runtime.executor.commands import Event, Executor, LoadInPlace, Ran, Run
from runtime.executor.processes.supervisor import Lost
from runtime.model.chunk import SampledTokens
from runtime.sequences.sequence import Sequence


class _Step(NamedTuple):
    work: list[Work]
    run: Run

    @property
    def verifies_drafts(self) -> bool:
        return any(chunk.sampled > 1 for chunk in self.run.chunks)


class StepEngine:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        speculator: Speculator | None,
        observer: Observer,
        description: str,
        counts_ticks: bool,
    ) -> None:
        self.executor = executor
        self.scheduler = scheduler
        self.speculator = speculator
        self.description = description
        self.stats = scheduler.stats
        self.capacity = scheduler.capacity
        self.concurrency = scheduler.max_seqs
        self.overlap = executor.asynchronous  # the next step is planned while this one runs
        self._observer = observer
        self._counts_ticks = counts_ticks
        self._rounds: WholeRounds | None = None
        if speculator and executor.loaded.most_in_a_round:
            self._rounds = WholeRounds(executor, scheduler, speculator, observer)
        # At most one of these two is in flight.
        self._in_flight: _Step | None = None
        self._round_in_flight: Launched | None = None
        self._put_off: Choice | None = None  # until what is in flight has been collected
        self._events: deque[Event] = deque()
        self._tickets = itertools.count()

    @property
    def kv_usage(self) -> float:
        return self.scheduler.cache.usage

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        choice = self._choose()
        if self._rounds and not self._in_flight:
            unread = self._round_in_flight
            self._round_in_flight = self._rounds.launch(choice, unread)
            if unread:
                if not self._round_in_flight:
                    self._put_off = choice
                return self._rounds.collect(unread)
            if self._round_in_flight:
                return []
        return self._step_in_parts(choice)

    def _choose(self) -> Choice:
        """How deep to draft. A choice may be a probe that has been saved up for, so none is dropped."""
        put_off, self._put_off = self._put_off, None
        if put_off:
            return put_off
        return self.speculator.choose(self.scheduler.running) if self.speculator else Choice()

    def _step_in_parts(self, choice: Choice) -> list[Sequence]:
        previous, self._in_flight = self._in_flight, None
        if previous and self._needs_the_draws(choice):
            self._put_off = choice
            return self._collect(previous)
        step = self._launch(choice, follows=previous is not None)
        if step is None:
            return self._collect(previous) if previous else self._idle()
        if self.overlap and not choice.depth and not step.verifies_drafts:
            return self._leave_in_flight(step, previous)
        self._send_masks(step)
        return self._collect(step)

    def _needs_the_draws(self, choice: Choice) -> bool:
        """Those still on the device. Drafts build on them, and a preempted sequence would lose its own."""
        return bool(choice.depth) or self.scheduler.would_preempt() or forced_tokens_pay(self.scheduler.running)

    def _leave_in_flight(self, step: _Step, previous: _Step | None) -> list[Sequence]:
        self._in_flight = step
        advanced = self._collect(previous) if previous else []
        if self._in_flight:  # unless the ranks were lost meanwhile
            self._send_masks(step)
            self._stand_in_for_draws(step)
        return advanced

    def _idle(self) -> list[Sequence]:
        if any(isinstance(event, Lost) for event in self.executor.collect(wait=False)):
            self._lose_all()
        return []

    def _launch(self, choice: Choice, follows: bool) -> _Step | None:
        """`follows` is whether the step before is still in flight."""
        if not (plan := self.scheduler.plan()):
            return None
        if not follows:
            self.scheduler.add_forced(plan)
        if self.speculator:
            self.speculator.add_drafts(self.scheduler, plan, choice)
        work = self.scheduler.issue(plan)
        chunks = [item.chunk for item in work]
        run = Run(next(self._tickets), self.scheduler.take_swaps(), chunks, follows, masked=needs_masks(work))
        self.executor.submit(run)
        if self._counts_ticks and any(item.is_decoding for item in work):
            self.stats.ticks += 1
        return _Step(work, run)

    def _send_masks(self, step: _Step) -> None:
        """Call it once the step before has been collected."""
        if step.run.masked:
            self.executor.submit(masks_for(step.run.ticket, step.work))

    def _stand_in_for_draws(self, step: _Step) -> None:
        """Gives each sequence its unread draw as a tail, so that the next step can be planned now."""
        sampling = [item for item in step.work if item.chunk.sampled]
        for reference, item in enumerate(sampling, -len(sampling)):
            if not item.stale and item.sequence.room > 0:
                item.sequence.tokens.append(reference)

    def _next_answer(self) -> Ran | Lost:
        while True:
            if not self._events:
                self._events += self.executor.collect()
            if isinstance(event := self._events.popleft(), Ran | Lost):
                return event

    def _lose_all(self) -> None:
        self._in_flight = self._put_off = None
        self.scheduler.lose_all()
        if self.speculator:
            self.speculator.forget_prefixes()

    def _collect(self, step: _Step) -> list[Sequence]:
        if isinstance(ran := self._next_answer(), Lost):
            self._lose_all()
            return []
        assert isinstance(ran, Ran) and ran.ticket == step.run.ticket
        advanced = []
        for item, draws in zip(step.work, ran.draws.by_chunk(step.run.chunks), strict=True):
            if not item.stale and self._commit(item, draws):
                advanced.append(item.sequence)
        self._observer.ran(step.work, step.run, ran)
        if self.speculator:
            self.speculator.learn_forward(step.run.chunks, ran.seconds)
        return advanced

    def _commit(self, item: Work, draws: SampledTokens) -> bool:
        """Whether the sequence gained tokens, or ended."""
        sequence, _, chunk = item
        before = sequence.committed
        if chunk.sampled == 1:  # any tail is this very draw's stand-in, whose KV is already being computed
            del sequence.tokens[before:]
        if self.speculator:
            self.speculator.judge.verify(sequence, chunk, draws)
        else:
            sequence.verify(chunk, draws)
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
            return True
        return sequence.committed > before

    def renew(self, changed: abc.Sequence[str]) -> None:
        self.scheduler.cache.forget_prefixes()
        if self.speculator:
            self.speculator.forget_prefixes()
        if changed:
            self.executor.load_in_place(LoadInPlace(changed))

    def close(self) -> None:
        self._in_flight = self._round_in_flight = None
        self.executor.close()
