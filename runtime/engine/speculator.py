"""Rounds of drafts, for any engine whose scheduler plans forwards: how deep, for whom, and what was learnt."""

import math
from collections import Counter, abc
from collections.abc import Collection, Iterable
from typing import NamedTuple

from runtime.engine.config.groups import MAX_DEPTH
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.model.chunk import Chunk, Drafting
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import DepthController, Terms
from runtime.speculation.drafters import ModelDrafter
from runtime.speculation.judge import Judge

_MATCH_FOR_LONG_COPY = 4  # tokens


class Choice(NamedTuple):
    depth: int = 0
    terms: Terms | None = None  # under `auto`
    batch: int = 0
    is_probe: bool = False
    only: Sequence | None = None  # the one sequence that a probe is for, if it is not for all

    @property
    def token_seconds(self) -> float | None:
        """What a token is worth, if each sequence is to have its own depth."""
        return self.terms.token_seconds if self.terms and not self.is_probe else None


class Speculator:
    def __init__(self, drafter: ModelDrafter | None, depth: int | DepthController, stepwise: bool = False) -> None:
        """With no `drafter`, prompt lookup drafts alone.

        If `stepwise`, each of the drafter's tokens is judged before the next is made. A GPU would wait for that.
        """
        self.drafter, self.depth, self._stepwise = drafter, depth, stepwise
        self.judge = Judge()

    def forget_prefixes(self) -> None:
        if self.drafter:
            self.drafter.cache.forget_prefixes()

    def choose(self, sequences: Iterable[Sequence], stages: int = 1) -> Choice:
        """In a pipeline, the sequences make a batch for each stage."""
        if isinstance(self.depth, int):
            return Choice(self.depth)
        decoding = [each for each in sequences if each.committed > each.prompt_len and each.room > 0]
        if not decoding:
            return Choice()
        backlogs = {sequence: self.drafter.backlog(sequence) if self.drafter else 0 for sequence in decoding}
        remaining = sum(min(sequence.room, 128) for sequence in decoding) / len(decoding)
        batches = min(stages, len(decoding))
        batch = math.ceil(len(decoding) / batches)
        backlog = sum(backlogs.values()) // batches
        terms = self.depth.choose(batch, backlog, remaining, batches / stages)
        only = None if terms.depth else min(decoding, key=backlogs.__getitem__)
        depth = self.depth.probe(batch, terms, backlogs[only] if only else backlog)
        return Choice(terms.depth, terms, batch) if depth is None else Choice(depth, terms, batch, True, only)

    def add_drafts(self, scheduler: Scheduler, plan: dict[Sequence, int], choice: Choice) -> None:
        """Lengthens the tails and the plan. It waits for the drafter."""
        allowed, drafting_seconds, rows = {}, 0.0, sum(plan.values())
        if choice.depth:
            decoding = (each for each in scheduler.may_draft(plan) if choice.only in (None, each))
            allowed = scheduler.allow_drafts({each: self._most_drafts(each, choice) for each in decoding}, rows)
        if allowed and self.drafter:
            drafting_seconds = self._consult(self.drafter, allowed, rows, choice)
        for sequence, most in allowed.items():
            self.judge.add_copy(sequence, most - sequence.tail)
        if allowed and choice.token_seconds:
            self._trim(allowed, rows, choice.token_seconds)
        for sequence in allowed:
            plan[sequence] += sequence.tail
        if choice.is_probe and choice.terms:
            self._controller.pay_for_probe(choice.batch, choice.depth, drafting_seconds, choice.terms)

    @property
    def _controller(self) -> DepthController:
        assert isinstance(self.depth, DepthController)
        return self.depth

    def _most_drafts(self, sequence: Sequence, choice: Choice) -> int:
        if not choice.token_seconds:
            return choice.depth
        hint = self.judge.hint(sequence)
        return MAX_DEPTH if hint and hint.matched >= _MATCH_FOR_LONG_COPY else self._controller.max_depth

    def _consult(self, drafter: ModelDrafter, allowed: dict[Sequence, int], rows: int, choice: Choice) -> float:
        """Adds the drafter's tokens to the tails. Returns its seconds."""
        asking = list(allowed)
        total_seconds = 0.0
        stride = 1 if self._stepwise else choice.depth
        while True:
            if choice.token_seconds:
                asking = [sequence for sequence in asking if not self.judge.is_sure(sequence)]
            depths = {sequence: min(stride, allowed[sequence] - sequence.tail) for sequence in asking}
            drafts, drafting, seconds = drafter.draft(depths)
            self._learn_drafting(drafter, drafting, seconds)
            total_seconds += seconds
            for sequence, own in drafts.items():
                self.judge.add_drafts(sequence, own)
            asking = [each for each, own in drafts.items() if own.tokens and each.tail < allowed[each]]
            if asking and self._stepwise and choice.token_seconds:
                asking = self._worth_a_forward(asking, rows + sum(each.tail for each in allowed), choice.token_seconds)
            if not (asking and self._stepwise):
                return total_seconds

    def _worth_a_forward(self, sequences: abc.Sequence[Sequence], rows: int, token_seconds: float) -> list[Sequence]:
        chances = {sequence: sequence.chances()[-1] for sequence in sequences}
        ranked = sorted(chances, key=chances.__getitem__, reverse=True)
        return ranked[: self._controller.worth_a_forward([chances[each] for each in ranked], rows, token_seconds)]

    def _trim(self, sequences: Collection[Sequence], rows: int, token_seconds: float) -> None:
        """Keeps the batch's likeliest drafts, as many as pay for their rows."""
        drafts = [(chance, sequence) for sequence in sequences for chance in sequence.chances()]
        drafts.sort(key=lambda draft: draft[0], reverse=True)
        count = self._controller.worth_a_row([chance for chance, _ in drafts], rows, token_seconds)
        kept = Counter(sequence for _, sequence in drafts[:count])
        for sequence in sequences:
            sequence.keep_drafts(kept[sequence])

    def _learn_drafting(self, drafter: ModelDrafter, drafting: Drafting, seconds: float) -> None:
        caught_up = all(len(chunk.tokens) <= drafter.usual_reading for chunk in drafting.chunks)
        if isinstance(self.depth, DepthController) and caught_up and seconds and any(drafting.depths):
            self.depth.observe_drafting(len(drafting.chunks), seconds / max(drafting.depths))

    def learn_forward(self, chunks: abc.Sequence[Chunk], seconds: float) -> None:
        """Call it once the judge has verified the chunks."""
        counts = self.judge.take_counts()
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if isinstance(self.depth, DepthController):
            self.depth.observe(*counts)
            if rows == sum(chunk.sampled for chunk in chunks):  # prefill rows skip the head, and cost less
                self.depth.target.observe(rows, seconds)

    def learn_round(self, batch: int, depth: int, seconds: float) -> None:
        """As `learn_forward`, for a whole round."""
        counts = self.judge.take_counts()
        if isinstance(self.depth, DepthController):
            self.depth.observe(*counts)
            self.depth.observe_round(batch, depth, seconds)
