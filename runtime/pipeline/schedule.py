"""The pipeline's beat, as a state machine over integers.

On each tick every stage runs one batch, and the batches then move up a stage. Without an adapter a sequence
waits for its tokens to come out of the last stage, so the sequences form micro-batches; a drafter's round travels as
one chunk. With an adapter it enters the first stage again on the very next tick, on the same KV.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass

from runtime.engine.scheduler import Scheduler, Work
from runtime.engine.sequence import Sequence
from runtime.engine.speculation import Speculator
from runtime.executor.commands import Move, Run
from runtime.model.chunk import LENGTH_THRESHOLDS, Draws, EarlyDraft, resolved
from runtime.pipeline.second_opinion import Opinion, SecondOpinion
from runtime.pipeline.selection import Selector


@dataclass(eq=False)
class _Item:
    work: Work
    doomed: bool = False
    draft: int | None = None  # of the token that this work will draw
    logprob: float = 0.0
    confidence: float = 0.0  # with the logprobs of the unverified drafts before it
    kept: bool = False
    opinion: Opinion | None = None


class PipelineSchedule:
    def __init__(
        self,
        scheduler: Scheduler,
        stages: int,
        selector: Selector | None,
        length_rules: Items[tuple[float, float]] = (),
        second_opinion: SecondOpinion | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """`length_rules` has the length predictor's (cut-off, precision) for each threshold."""
        self.scheduler, self.selector, self.length_rules = scheduler, selector, length_rules
        self.second_opinion, self.speculator = second_opinion, speculator
        # For measuring: the position, the adapter's draft, and the token and logprob that were used.
        self.on_draft: Callable[[Sequence, int, EarlyDraft, tuple[int, float]], object] | None = None
        self._stages: list[list[_Item]] = [[] for _ in range(stages)]
        self._swaps: list[list[Move]] = [[] for _ in range(stages)]  # they travel with the batch that they precede
        self._tickets = itertools.count()

    @property
    def in_transit(self) -> bool:
        """Whether a stage has sent rows that the next has yet to receive."""
        return any(self._stages[:-1])

    def work_on(self, stage: int) -> list[Work]:
        return [item.work for item in self._stages[stage]]

    def begin_tick(self) -> list[Run]:
        """A run for each stage. One with no swaps, chunks or incoming rows need not be sent."""
        first = self._enter()
        runs = [first]
        self._swaps = [list(first.swaps), *self._swaps[:-1]]
        for stage, arriving in enumerate(self._stages[1:], 1):
            rows = [not item.doomed for item in arriving for _ in item.work.chunk.tokens]
            self._stages[stage] = [item for item in arriving if not item.doomed]
            kept = None if all(rows) else [row for row, wanted in enumerate(rows) if wanted]
            chunks = [item.work.chunk for item in self._stages[stage]]
            runs.append(Run(next(self._tickets), self._swaps[stage], None, chunks, False, len(rows), kept))
        work = (item.work for items in self._stages for item in items if not item.work.stale)
        self.scheduler.stats.ticks += any(chunk.start >= sequence.prompt_len for sequence, _, chunk in work)
        return runs

    def _enter(self) -> Run:
        """Moves every batch up a stage, and makes the first stage's."""
        scheduler, stages = self.scheduler, len(self._stages)
        sequences = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_seqs)
        plan, drafting = scheduler.plan(None if self.selector else -(-sequences // stages)), None
        if self.speculator and plan:
            choice = self.speculator.choose(plan, min(1, sequences / stages))
            drafting = self.speculator.add_drafts(scheduler, plan, choice)
        work = scheduler.issue(plan)
        self._stages = [[_Item(each) for each in work], *self._stages[:-1]]
        return Run(next(self._tickets), scheduler.take_swaps() if work else (), drafting, [each.chunk for each in work])

    def lose_all(self) -> None:
        """The executor has lost its KV, and all that was between its stages."""
        self._stages, self._swaps = [[] for _ in self._stages], [[] for _ in self._stages]
        self.scheduler.lose_all()
        if self.speculator:
            self.speculator.drafter.lose_all()

    def read_drafts(self, unread: Items[int]) -> None:
        """Takes a draft model's tokens from the first stage. Later stages need them for penalties."""
        for item in self._stages[0]:
            sequence, epoch, chunk = item.work
            if chunk.sampled > 1:
                item.work = Work(sequence, epoch, chunk._replace(tokens=resolved(chunk.tokens, unread)))
                if not item.work.stale:
                    sequence.resolve_tail(unread)

    def end_tick(self, drafts: Items[EarlyDraft | None], draws: Items[Draws]) -> list[Sequence]:
        """Takes the adapter's drafts and the last stage's draws. Returns the sequences that gained tokens."""
        in_flight: dict[Sequence, list[_Item]] = defaultdict(list)  # and still to be verified after this tick
        for item in (item for items in self._stages[:-1] for item in items if not item.work.stale):
            in_flight[item.work.sequence].append(item)
        finishing = zip(self._stages[-1], draws, strict=True)
        advanced = [
            item.work.sequence for item, drawn in finishing if self._verify(item, drawn, in_flight[item.work.sequence])
        ]
        if drafts and self.selector:
            for item, draft in zip(self._stages[0], drafts, strict=True):
                if draft and not item.work.stale:
                    self._consider(item, draft, in_flight[item.work.sequence], self.selector)
        return advanced

    def _verify(self, item: _Item, draws: Draws, behind: list[_Item]) -> bool:
        sequence, _, chunk = item.work
        if item.work.stale:
            return False
        if item.opinion:
            item.opinion.record.observe(item.opinion.token == draws.tokens[0], 1, memory=500)
        if self.selector and item.draft is not None:
            self.selector.observe(
                item.confidence, item.draft == draws.tokens[0], item.kept, len(self.scheduler.running)
            )
            if self.scheduler.lookahead:
                self.scheduler.lookahead.theta = self.selector.early
        verify = self.speculator.verify if self.speculator else Sequence.verify
        if not verify(sequence, chunk, draws):
            # Everything of it behind this row stood on the wrong draft. Work that is stale for any other
            # reason runs on, because the prefix cache may already count on its KV.
            for later in behind:
                later.doomed = True
            sequence.epoch += 1
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return bool(draws.tokens or sequence.finish_reason)

    def _consider(self, item: _Item, draft: EarlyDraft, in_flight: list[_Item], selector: Selector) -> None:
        sequence, (token, logprob, length_scores) = item.work.sequence, draft
        if self.second_opinion:
            greedy = sequence.rule.temperature == 0
            token, logprob, item.opinion = self.second_opinion.improve(sequence.tokens, greedy, token, logprob)
        if self.on_draft:
            self.on_draft(sequence, item.work.chunk.end, draft, (token, logprob))
        rules = zip(LENGTH_THRESHOLDS, length_scores, self.length_rules, strict=False)
        sequence.ends_within = next(
            ((tokens, precision) for tokens, score, (cutoff, precision) in rules if score >= cutoff), (0, 0.0)
        )
        if sequence.room > 0:
            item.draft, item.logprob = token, logprob
            item.confidence = sum(each.logprob for each in in_flight)
            item.kept = selector.keeps(item.confidence)
            if item.kept:
                sequence.propose([token])
