"""The engine for one stage, whole or in shards: plan, draft if that pays, run one forward, verify."""

import itertools
from collections import deque
from typing import NamedTuple

from runtime.engine.base import BaseEngine
from runtime.engine.masking import forced_tokens_pay, needs_masks
from runtime.engine.recorder import RunRecorder
from runtime.engine.rounds import LaunchedRound, WholeRounds
from runtime.engine.scheduling.scheduler import Scheduler, Work
from runtime.executor.commands import Event, Executor, Ran, Run
from runtime.executor.processes.supervisor import Lost
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import DepthChoice


class _Step(NamedTuple):
    run: Run
    work: list[Work]


class StepEngine(BaseEngine):
    def __init__(
        self, executor: Executor, scheduler: Scheduler, recorder: RunRecorder, description: str, counts_ticks: bool
    ) -> None:
        super().__init__(executor, scheduler, recorder, description)
        self.overlap = executor.asynchronous  # whether the next step is planned while this one runs
        self.rounds = WholeRounds(executor, scheduler, recorder) if executor.loaded.most_in_a_round else None
        self._counts_ticks = counts_ticks
        # At most one of these two is in flight.
        self._in_flight: _Step | None = None
        self._round_in_flight: LaunchedRound | None = None
        # A choice that one step could not use is kept for the next, since it may be a probe that was saved up for.
        self._deferred_choice: DepthChoice | None = None
        self._events: deque[Event] = deque()
        self._tickets = itertools.count()

    def step(self) -> list[Sequence]:
        choice = self._deferred_choice or self.speculator.choose(self.scheduler.running)
        self._deferred_choice = None
        if self.rounds and not self._in_flight:
            unread = self._round_in_flight
            self._round_in_flight = self.rounds.launch(choice, unread)
            if unread:
                if not self._round_in_flight:
                    self._deferred_choice = choice
                return self.rounds.collect(unread)
            if self._round_in_flight:
                return []
        return self._step_in_parts(choice)

    def _step_in_parts(self, choice: DepthChoice) -> list[Sequence]:
        previous, self._in_flight = self._in_flight, None
        if previous and self._needs_unread_tokens(choice):
            self._deferred_choice = choice
            return self._collect(previous)
        step = self._launch(choice, follows=previous is not None)
        if step is None:
            return self._collect(previous) if previous else self._idle()
        if self.overlap and not choice.depth and not any(chunk.sampled > 1 for chunk in step.run.chunks):
            return self._leave_in_flight(step, previous)
        self._send_masks(*step)
        return self._collect(step)

    def _needs_unread_tokens(self, choice: DepthChoice) -> bool:
        """Whether planning needs the last step's tokens. Drafts build on them, and preemption would lose them."""
        return bool(choice.depth) or self.scheduler.would_preempt() or forced_tokens_pay(self.scheduler.running)

    def _leave_in_flight(self, step: _Step, previous: _Step | None) -> list[Sequence]:
        """Collects the step before, and gives each sequence its unread token as a negative id, for the next plan."""
        self._in_flight = step
        advanced = self._collect(previous) if previous else []
        if self._in_flight:  # Nothing is in flight if the ranks were lost meanwhile.
            self._send_masks(*step)
            sampling = [item for item in step.work if item.chunk.sampled]
            for reference, item in enumerate(sampling, -len(sampling)):
                if not item.stale and item.sequence.room > 0:
                    item.sequence.tokens.append(reference)
        return advanced

    def _idle(self) -> list[Sequence]:
        if any(isinstance(event, Lost) for event in self.executor.collect(wait=False)):
            self._preempt_all()
        return []

    def _launch(self, choice: DepthChoice, follows: bool) -> _Step | None:
        """Plans a step and submits it. `follows` is whether the step before is still in flight."""
        if not (plan := self.scheduler.plan()):
            return None
        if not follows:
            self.scheduler.add_forced(plan)
        if choice.depth or choice.probing:
            self.scheduler.add_drafts(plan, choice)
        work = self.scheduler.issue(plan)
        chunks = [item.chunk for item in work]
        run = Run(next(self._tickets), self.scheduler.take_swaps(), chunks, follows, masked=needs_masks(work))
        self.executor.submit(run)
        if self._counts_ticks and any(item.is_decoding for item in work):
            self.stats.ticks += 1
        return _Step(run, work)

    def _next_answer(self) -> Ran | Lost:
        while True:
            if not self._events:
                self._events += self.executor.collect()
            if isinstance(event := self._events.popleft(), Ran | Lost):
                return event

    def _preempt_all(self) -> None:
        self._in_flight = self._deferred_choice = None
        self.scheduler.preempt_all()

    def _collect(self, step: _Step) -> list[Sequence]:
        """Waits for a step and verifies it. Returns the sequences that gained tokens, or ended."""
        if isinstance(ran := self._next_answer(), Lost):
            self._preempt_all()
            return []
        assert isinstance(ran, Ran) and ran.ticket == step.run.ticket
        advanced = []
        for (sequence, epoch, chunk), sampled in zip(step.work, ran.sampled.by_chunk(step.run.chunks), strict=True):
            if epoch != sequence.epoch:
                continue
            if chunk.sampled == 1:  # Any tail is this very token's negative id, whose KV is already being computed.
                del sequence.tokens[sequence.committed :]
            self.speculator.verify(sequence, chunk, sampled)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
            if sampled.tokens or sequence.finish_reason:
                advanced.append(sequence)
        self._recorder.ran(step.work, step.run, ran)
        self._learn(step.work, ran.seconds)
        return advanced
