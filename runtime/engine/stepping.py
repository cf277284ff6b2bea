"""The engine for one stage, whole or in shards: schedule, draft if that pays, run one forward, verify."""

import itertools
from collections import deque
from collections.abc import Sequence as Items
from typing import NamedTuple

from runtime.engine.masking import forced_tokens_pay, masks_for, needs_masks
from runtime.engine.observer import Observer
from runtime.engine.rounds import Launched, WholeRounds
from runtime.engine.scheduler import Scheduler, Work
from runtime.engine.sequence import Sequence
from runtime.engine.speculation import Choice, Speculator
from runtime.executor.commands import Event, Executor, Ran, Refill, Run
from runtime.executor.processes.supervisor import Lost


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
        self.executor, self.scheduler, self.speculator, self._observer = executor, scheduler, speculator, observer
        self.stats, self.description, self._counts_ticks = scheduler.stats, description, counts_ticks
        self.capacity, self.concurrency = scheduler.capacity, scheduler.max_seqs
        self.overlap = executor.asynchronous  # the next step is scheduled while this one runs
        self._in_flight: _Step | None = None
        has_rounds = executor.loaded.most_in_a_round
        self._rounds = WholeRounds(executor, scheduler, speculator, observer) if speculator and has_rounds else None
        self._round_in_flight: Launched | None = None
        self._put_off: Choice | None = None  # until what is in flight has been collected
        self._events: deque[Event] = deque()
        self._tickets = itertools.count()

    @property
    def kv_usage(self) -> float:
        return self.scheduler.pool.usage

    def add(self, sequence: Sequence) -> None:
        self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        choice = self._put_off or (self.speculator.choose(self.scheduler.running) if self.speculator else Choice())
        self._put_off = None
        if self._rounds and not self._in_flight:
            unread = self._round_in_flight
            self._round_in_flight = self._rounds.launch(choice, unread)
            if unread:
                self._put_off = None if self._round_in_flight else choice
                return self._rounds.collect(unread)
            if self._round_in_flight:
                return []
        return self._step_in_parts(choice)

    def _step_in_parts(self, choice: Choice) -> list[Sequence]:
        previous, self._in_flight = self._in_flight, None
        # Drafts need the tokens that are still on the device, and a preempted sequence would lose its own.
        if previous and (choice.depth or self.scheduler.would_preempt() or forced_tokens_pay(self.scheduler.running)):
            self._put_off = choice
            return self._collect(previous)
        step = self._launch(choice, follows=previous is not None)
        if step and self.overlap and not choice.depth and not step.verifies_drafts:
            self._in_flight = step
            advanced = self._collect(previous) if previous else []
            if self._in_flight:
                self._send_masks(step)
                self._stand_in_for_draws(step)
            return advanced
        if step:
            self._send_masks(step)
        if finished := step or previous:
            return self._collect(finished)
        if any(isinstance(event, Lost) for event in self.executor.collect(wait=False)):
            self._lose_all()
        return []

    def _launch(self, choice: Choice, follows: bool) -> _Step | None:
        if not (plan := self.scheduler.plan()):
            return None
        if not follows:
            self.scheduler.add_forced(plan)
        if self.speculator:
            self.speculator.add_drafts(self.scheduler, plan, choice)
        work = self.scheduler.issue(plan)
        swaps, chunks = self.scheduler.take_swaps(), [item.chunk for item in work]
        run = Run(next(self._tickets), swaps, chunks, follows, masked=needs_masks(work))
        self.executor.submit(run)
        if self._counts_ticks:
            self.stats.ticks += any(chunk.start >= sequence.prompt_len for sequence, _, chunk in work)
        return _Step(work, run)

    def _send_masks(self, step: _Step) -> None:
        """Call it once the step before has been collected."""
        if step.run.masked:
            self.executor.submit(masks_for(step.run.ticket, step.work))

    def _stand_in_for_draws(self, step: _Step) -> None:
        """Gives each sequence its unread draw as a tail, so that the next step can be scheduled now."""
        sampling = [item for item in step.work if item.chunk.sampled]
        for reference, item in enumerate(sampling, -len(sampling)):
            if not item.stale and item.sequence.room > 0:
                item.sequence.tokens.append(reference)

    def _next_answer(self) -> Ran | Lost:
        while True:
            self._events += [] if self._events else self.executor.collect()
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
        advanced, verify = [], self.speculator.judge.verify if self.speculator else Sequence.verify
        for (sequence, epoch, chunk), draws in zip(step.work, ran.draws.by_chunk(step.run.chunks), strict=True):
            if epoch != sequence.epoch:
                continue
            before = sequence.committed
            if chunk.sampled == 1:  # any tail is this very draw's stand-in, whose KV is already being computed
                del sequence.tokens[before:]
            verify(sequence, chunk, draws)
            if sequence.committed > before or sequence.finish_reason:
                advanced.append(sequence)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        self._observer.ran(step.work, step.run, ran)
        if self.speculator:
            self.speculator.learn_forward(step.run.chunks, ran.seconds)
        return advanced

    def renew(self, changed: Items[str]) -> None:
        self.scheduler.pool.forget_prefixes()
        if self.speculator:
            self.speculator.forget_prefixes()
        if changed:
            self.executor.refill(Refill(changed))

    def close(self) -> None:
        self._in_flight = self._round_in_flight = None
        self.executor.close()
