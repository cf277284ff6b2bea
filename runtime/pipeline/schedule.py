"""The pipeline's beat, as a state machine over integers.

On each tick every stage runs one batch, and the batches then move up a stage. Without drafts a sequence
waits for its token to come out of the last stage, so the sequences form micro-batches. With drafts it
enters the first stage again on the very next tick, on the same KV.
"""

from collections import defaultdict
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass
from typing import NamedTuple

from runtime.engine.lookahead import THRESHOLDS
from runtime.engine.scheduler import Scheduler, Work
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Chunk, Draws
from runtime.pipeline.second_opinion import Opinion, SecondOpinion
from runtime.pipeline.selection import Selector

Draft = tuple[int, float, list[float]]  # token, logprob, length scores


class Command(NamedTuple):
    chunks: list[Chunk]
    incoming_rows: int  # what the stage before sent
    kept_rows: list[int] | None  # which of them are still wanted; None for all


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
    ) -> None:
        """`length_rules` has the length predictor's (cut-off, precision) for each threshold."""
        self.scheduler, self.selector, self.length_rules = scheduler, selector, length_rules
        self.second_opinion = second_opinion
        # For measuring: the position, the adapter's draft, and the token and logprob that were used.
        self.on_draft: Callable[[Sequence, int, Draft, tuple[int, float]], object] | None = None
        self._stages: list[list[_Item]] = [[] for _ in range(stages)]

    @property
    def in_transit(self) -> bool:
        """Whether a stage has sent rows that the next has yet to receive."""
        return any(self._stages[:-1])

    def begin_tick(self) -> list[Command]:
        """A command for each stage. One with no chunks and no incoming rows need not be sent."""
        scheduler, count = self.scheduler, len(self._stages)
        sequences = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_seqs)
        entering = [
            _Item(work) for work in scheduler.issue(scheduler.plan(None if self.selector else -(-sequences // count)))
        ]
        commands, moved = [Command([item.work.chunk for item in entering], 0, None)], [entering]
        for items in self._stages[:-1]:
            rows = [not item.doomed for item in items for _ in item.work.chunk.tokens]
            moved.append([item for item in items if not item.doomed])
            kept = None if all(rows) else [row for row, wanted in enumerate(rows) if wanted]
            commands.append(Command([item.work.chunk for item in moved[-1]], len(rows), kept))
        self._stages = moved
        work = [item.work for items in moved for item in items if not item.work.stale]
        scheduler.stats.ticks += any(chunk.start >= sequence.prompt_len for sequence, _, chunk in work)
        return commands

    def end_tick(self, drafts: Items[Draft | None] | None, draws: Items[Draws]) -> list[Sequence]:
        """Takes the first stage's drafts and the last stage's draws. Returns the sequences that gained tokens."""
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
        if not sequence.verify(chunk, draws):
            # Everything of it behind this row stood on the wrong draft. Work that is stale for any other
            # reason runs on, because the prefix cache may already count on its KV.
            for later in behind:
                later.doomed = True
            sequence.epoch += 1
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return bool(draws.tokens or sequence.finish_reason)

    def _consider(self, item: _Item, draft: Draft, in_flight: list[_Item], selector: Selector) -> None:
        sequence, (token, logprob, length_scores) = item.work.sequence, draft
        if self.second_opinion:
            greedy = sequence.rule.temperature == 0
            token, logprob, item.opinion = self.second_opinion.improve(sequence.tokens, greedy, token, logprob)
        if self.on_draft:
            self.on_draft(sequence, item.work.chunk.end, draft, (token, logprob))
        rules = zip(THRESHOLDS, length_scores, self.length_rules, strict=False)
        sequence.ends_within = next(
            ((tokens, precision) for tokens, score, (cutoff, precision) in rules if score >= cutoff), (0, 0.0)
        )
        if sequence.room > 0:
            item.draft, item.logprob = token, logprob
            item.confidence = sum(each.logprob for each in in_flight)
            item.kept = selector.keeps(item.confidence)
            if item.kept:
                sequence.propose([token])
