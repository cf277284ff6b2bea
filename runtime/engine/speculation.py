"""Rounds of drafts, for any engine whose scheduler plans forwards: how deep, for whom, and what was learnt."""

import math
from collections.abc import Iterable
from collections.abc import Sequence as Items
from typing import NamedTuple

from runtime.engine.depth import DepthController
from runtime.engine.drafters import Drafter
from runtime.engine.scheduler import Scheduler
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Chunk, Drafting, Draws


class Choice(NamedTuple):
    depth: int = 0
    probing: Sequence | None = None  # the one sequence that it applies to, if this is only a probe


class Speculator:
    def __init__(self, drafter: Drafter, depth: int | DepthController) -> None:
        self.drafter, self.depth = drafter, depth
        self._accepted = self._verified = 0  # since the controller last heard

    def choose(self, sequences: Iterable[Sequence], stages: int = 1) -> Choice:
        """In a pipeline, the sequences make a batch for each stage."""
        if isinstance(self.depth, int):
            return Choice(self.depth)
        decoding = [each for each in sequences if each.committed > each.prompt_len and each.room > 0]
        if not decoding:
            return Choice()
        backlogs = {sequence: self.drafter.backlog(sequence) for sequence in decoding}
        remaining = sum(min(sequence.room, 128) for sequence in decoding) / len(decoding)
        batches = min(stages, len(decoding))
        batch, backlog = math.ceil(len(decoding) / batches), sum(backlogs.values()) // batches
        if depth := self.depth.choose(batch, backlog, remaining, batches / stages):
            return Choice(depth)
        nearest = min(decoding, key=backlogs.__getitem__)
        return Choice(1, nearest) if self.depth.probe(batch, backlogs[nearest]) else Choice()

    def add_drafts(self, scheduler: Scheduler, plan: dict[Sequence, int], choice: Choice) -> Drafting | None:
        """Lengthens the tails and the plan. Returns what a draft model must run first."""
        allowed = scheduler.allow_drafts(plan, *choice) if choice.depth else {}
        drafting = self.drafter.propose(allowed) if allowed else None
        for sequence in allowed:
            plan[sequence] += sequence.tail
        return drafting

    def verify(self, sequence: Sequence, chunk: Chunk, draws: Draws) -> bool:
        """`Sequence.verify`, counted."""
        counts = sequence.speculation
        accepted_before, verified_before = counts.accepted_tokens, counts.verified_drafts
        no_rejection = sequence.verify(chunk, draws)
        if not sequence.drafts_are_forced:
            self._accepted += counts.accepted_tokens - accepted_before
            self._verified += counts.verified_drafts - verified_before
        return no_rejection

    def learn_drafting(self, drafting: Drafting, seconds: float) -> None:
        # After a fully accepted round two tokens are new. More is a backlog, which would not be timed as an equal.
        caught_up = all(len(chunk.tokens) <= 2 for chunk in drafting.chunks)
        if isinstance(self.depth, DepthController) and self.depth.draft and caught_up and any(drafting.depths):
            self.depth.draft.observe(len(drafting.chunks), seconds / max(drafting.depths))

    def learn_forward(self, chunks: Items[Chunk], seconds: float) -> None:
        """Call it once the chunks have been verified."""
        if isinstance(self.depth, DepthController):
            self.depth.observe(self._accepted, self._verified)
            rows = sum(len(chunk.tokens) for chunk in chunks)
            if rows == sum(chunk.sampled for chunk in chunks):  # prefill rows skip the head, and cost less
                self.depth.target.observe(rows, seconds)
        self._accepted = self._verified = 0
