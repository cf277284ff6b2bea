"""A pipeline's schedule, as a state machine over integers.

On each tick every stage has one batch, and the batches then move up a stage. Without an adapter a sequence waits for
its tokens to come out of the last stage, so the sequences form micro-batches; a drafter's round travels as one chunk.
With an adapter a sequence enters the first stage again on the very next tick, on the same KV.

The next batch is planned while this tick runs. A sequence whose token is on its way gets a placeholder row. When the
results come, `settle` only fills those in, and the devices go on; `end_tick` then does the accounts.

    prepare -> plan(ahead=True) -> settle -> end_tick -> begin_tick       or, where planning needs the results,
    prepare -> settle -> end_tick -> plan(ahead=False) -> begin_tick
"""

import itertools
import math
from collections import abc, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.engine.masking import forced_tokens_pay, needs_masks
from runtime.engine.scheduling.scheduler import SHORT_PROMPT, Scheduler, Work
from runtime.errors import NO_TOKEN
from runtime.executor.commands import Run, Settle
from runtime.model.chunk import LENGTH_THRESHOLDS, Chunk, EarlyDrafts, Proposal, SampledTokens
from runtime.pipeline.selection import Selector
from runtime.sequences.ngrams import Match
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import DepthChoice

_SHORT_LONE_PROMPT = 256  # This takes the place of SHORT_PROMPT while no sequence is decoding.
_LEAST_CHANCE = 1e-9


class Results(NamedTuple):
    """What a tick ends with."""

    drafts: EarlyDrafts = EarlyDrafts()  # from the first stage
    sampled: SampledTokens = SampledTokens()  # from the last stage


@dataclass(eq=False, slots=True)
class _AdapterDraft:
    """The adapter's draft of the token that one row will sample. The first five fields are known before it is made."""

    index: int  # its place among its tick's drafts
    epoch: int
    forced: abc.Sequence[int]  # the token that a grammar forces at its position, if any
    match: Match  # what prompt lookup found for its position
    confidence: float  # the logprobs of the unverified drafts before it; and once it is made, its own too
    token: int = NO_TOKEN  # The token may be the adapter's, the grammar's or lookup's.
    logprob: float = 0.0
    kept: bool = False  # whether the selector lets the draft run


@dataclass(eq=False, slots=True)
class _Placeholder:
    """A row that takes the last stage's token, or the adapter's next draft if that token only confirms a draft."""

    sequence: Sequence
    epoch: int
    sample_index: int | None = None  # the place of its token among those that the last stage samples
    drafted: int | None = None  # the draft for that token's position
    next_draft: _AdapterDraft | None = None


@dataclass(eq=False)
class MicroBatch:
    run: Run | None = None  # An empty batch has no run.
    work: list[Work] = field(default_factory=list)
    drafts: dict[Sequence, _AdapterDraft] = field(default_factory=dict)
    prefill_rows: int = 0
    placeholders: abc.Sequence[_Placeholder] = ()
    settled: Settle | None = None  # what became of the placeholders


class PipelineScheduler:
    """Keeps a batch in each stage. Its `scheduler` admits and preempts sequences, and gives them their blocks."""

    def __init__(
        self,
        scheduler: Scheduler,
        stages: int,
        selector: Selector | None,
        length_rules: abc.Sequence[tuple[float, float]] = (),
    ) -> None:
        """A pipeline with an adapter has a `selector`. `length_rules` has a (cut-off, precision) for each threshold."""
        self.scheduler = scheduler
        self.selector = selector
        self.length_rules = length_rules
        self.batches = [MicroBatch() for _ in range(stages)]  # by stage
        self._speculator = scheduler.speculator
        self._next = MicroBatch()
        self._choice = DepthChoice()
        self._tickets = itertools.count()

    def preempt_all(self) -> None:
        """Restarts every sequence, after the executor has lost its KV and all that was between its stages."""
        self.batches = [MicroBatch() for _ in self.batches]
        self._next = MicroBatch()
        self.scheduler.preempt_all()

    def prepare(self) -> bool:
        """Begins a step. Returns whether the next batch can be planned before this tick's results."""
        if self.selector:
            self._expect_drafts()
        elif self._rounds_need_results():
            return False
        return not self.scheduler.would_preempt(more_tokens=1)  # A victim would lose the token that is on its way.

    def _rounds_need_results(self) -> bool:
        """Chooses the depth, and says whether a round begins or ends here. Neither fits a placeholder's one token."""
        self._choice = self._speculator.choose(self.scheduler.running, len(self.batches))
        ending = self.batches[-1].work
        if self._choice.depth or any(item.chunk.sampled > 1 for item in ending):
            return True
        return forced_tokens_pay([item.sequence for item in ending if item.chunk.sampled and not item.stale])

    def _expect_drafts(self) -> None:
        """Asks the grammars and prompt lookup while the first stage computes, so that `settle` need not."""
        unverified: dict[Sequence, float] = defaultdict(float)
        for batch in self.batches[1:-1]:
            for sequence, draft in batch.drafts.items():
                if draft.epoch == sequence.epoch:
                    unverified[sequence] += draft.logprob
        first = self.batches[0]
        for index, (sequence, epoch, _) in enumerate([item for item in first.work if item.chunk.sampled]):
            if epoch == sequence.epoch:
                forced = sequence.forced_from(len(sequence.tokens))[:1] if sequence.constraint else ()
                match = self._speculator.look_up(sequence)
                first.drafts[sequence] = _AdapterDraft(index, epoch, forced, match, unverified[sequence])

    def _expected_rows(self) -> dict[Sequence, _Placeholder]:
        """A placeholder for each sequence that this tick may give a token to run, and that has no other to run."""
        rows: dict[Sequence, _Placeholder] = {}
        for index, (sequence, epoch, _) in enumerate([item for item in self.batches[-1].work if item.chunk.sampled]):
            if epoch == sequence.epoch and sequence.committed < sequence.max_len - 1:
                drafted = sequence.tokens[sequence.committed] if sequence.tail else None
                rows[sequence] = _Placeholder(sequence, epoch, index, drafted)
        for sequence, draft in self.batches[0].drafts.items():
            if sequence.room > 0:
                rows.setdefault(sequence, _Placeholder(sequence, sequence.epoch)).next_draft = draft
        cache = self.scheduler.cache
        return {
            sequence: row for sequence, row in rows.items() if sequence.tables[cache].computed == len(sequence.tokens)
        }

    def _prompt_budget(self, backlog: int) -> int:
        """The next batch's rows of long prompts: level with the other batches', since the slowest sets the tick."""
        in_other_batches = sum(batch.prefill_rows for batch in self.batches[:-1])
        level = math.ceil((backlog + in_other_batches) / len(self.batches))
        any_decoding = any(sequence.committed > sequence.prompt_len for sequence in self.scheduler.running)
        return max(level, SHORT_PROMPT if any_decoding else _SHORT_LONE_PROMPT)

    def plan(self, ahead: bool) -> Run | None:
        """The batch that enters next, if there is any work for one."""
        scheduler = self.scheduler
        expected = self._expected_rows() if ahead else {}
        sequences = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_seqs)
        most_sampling = None if self.selector else math.ceil(sequences / len(self.batches))
        plan = scheduler.plan(most_sampling, expected, self._prompt_budget)
        if not plan:
            return None
        if not self.selector:  # With an adapter, forced tokens take the place of its drafts, one on each tick.
            scheduler.add_forced(plan)
        # A sequence that has just made way for another caller, and been admitted again, starts over.
        placeholders = [row for each, row in expected.items() if each in plan and each.epoch == row.epoch]
        for row in placeholders:
            del plan[row.sequence]
        prefill_rows = sum(count for count in plan.values() if count > 1)
        if self._choice.depth or self._choice.probing:
            scheduler.add_drafts(plan, self._choice)
        work = scheduler.issue(plan)
        templates = [self._template(row.sequence) for row in placeholders]
        masked = needs_masks(work) or any(row.sequence.constraint for row in placeholders)
        chunks = [item.chunk for item in work]
        run = Run(next(self._tickets), scheduler.take_swaps(), chunks, placeholders=templates, masked=masked)
        self._next = MicroBatch(run, work, prefill_rows=prefill_rows, placeholders=placeholders)
        return run

    def _template(self, sequence: Sequence) -> Chunk:
        """A placeholder's chunk, which lacks its token and position."""
        table = sequence.tables[self.scheduler.cache]
        others = table.for_range(sequence.committed, len(sequence.tokens) + 1) if table.other_groups else ()
        return Chunk((), 0, table.blocks, 1, sequence.rule, other_groups=others)

    def _choose_drafts(self, selector: Selector, made: EarlyDrafts) -> None:
        """Finds the token that `Speculator.join` will add for each draft, and whether the selector keeps it."""
        estimate = self._speculator.estimator.estimate
        for sequence, draft in self.batches[0].drafts.items():
            if draft.epoch != sequence.epoch or (token := made.tokens[draft.index]) == NO_TOKEN:
                continue
            logprob = made.logprobs[draft.index]  # Where the adapter drafts alone, this is the paper's confidence.
            length, copies = draft.match
            if draft.forced:
                token = draft.forced[0]
                logprob = 0.0
            elif copies:
                token, chance, _ = estimate(token, math.exp(logprob), copies[0], length, sequence.greedy)
                logprob = math.log(chance or _LEAST_CHANCE)
            draft.token = token
            draft.logprob = logprob
            draft.confidence += logprob
            draft.kept = selector.keeps(draft.confidence) and sequence.room > 0

    def _join_drafts(self, made: EarlyDrafts) -> None:
        """Adds the chosen drafts to the tails. A dropped one is taken back, and leaves an estimate to learn from."""
        for sequence, draft in self.batches[0].drafts.items():
            if draft.token != NO_TOKEN:
                proposal = Proposal([made.tokens[draft.index]], [math.exp(made.logprobs[draft.index])])
                self._speculator.join(sequence, proposal, 1, draft.forced, draft.match)
                if not draft.kept:
                    sequence.keep_drafts(sequence.tail - 1)

    def settle(self, results: Results) -> Settle | None:
        """Fills in the next batch's placeholders, if it has any. The devices wait for this and nothing else."""
        if self.selector:
            self._choose_drafts(self.selector, results.drafts)
        rows, positions, tokens = [], [], []
        for number, row in enumerate(self._next.placeholders):
            if row.sample_index is not None and (token := results.sampled.tokens[row.sample_index]) != row.drafted:
                position = row.sequence.committed
            elif row.next_draft and row.next_draft.kept:
                position = len(row.sequence.tokens)
                token = row.next_draft.token
            else:
                continue
            if token != NO_TOKEN:
                rows.append(number)
                positions.append(position)
                tokens.append(token)
        self._next.settled = Settle(rows, positions, tokens) if self._next.placeholders else None
        return self._next.settled

    def end_tick(self, results: Results) -> list[Sequence]:
        """Verifies the last stage's batch, after `settle`. Returns the sequences that gained tokens."""
        self._join_drafts(results.drafts)
        work = self.batches[-1].work
        advanced = []
        for item, sampled in zip(work, results.sampled.by_chunk([item.chunk for item in work]), strict=True):
            if item.epoch == item.sequence.epoch and self._verify(item, sampled):
                advanced.append(item.sequence)
        if self.selector:
            self._rank_drafts(self.selector, results.drafts)
        return advanced

    def _verify(self, item: Work, sampled: SampledTokens) -> bool:
        sequence, _, chunk = item
        if self.selector and (draft := self.batches[-1].drafts.get(sequence)) and draft.token != NO_TOKEN:
            was_right = draft.token == sampled.tokens[0]
            self.selector.observe(draft.confidence, was_right, draft.kept, len(self.scheduler.running), chunk.start)
        if not self._speculator.verify(sequence, chunk, sampled):
            # All its rows behind this one stood on the wrong draft. They run on, and are overwritten.
            sequence.epoch += 1
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return bool(sampled.tokens or sequence.finish_reason)

    def _rank_drafts(self, selector: Selector, made: EarlyDrafts) -> None:
        """Gives the selector and lookahead what they learn from those of this tick's drafts that still stand."""
        confidences = []
        for sequence, draft in self.batches[0].drafts.items():
            if draft.epoch != sequence.epoch:  # The draft followed a wrong one, so it is never run or counted.
                sequence.speculation.draft_tokens -= draft.kept
            elif draft.token != NO_TOKEN:
                confidences.append(draft.confidence)
                if made.length_scores:
                    rules = zip(LENGTH_THRESHOLDS, made.length_scores[draft.index], self.length_rules, strict=False)
                    bounds = ((tokens, precision) for tokens, score, (cutoff, precision) in rules if score >= cutoff)
                    sequence.ends_within = next(bounds, (0, 0.0))
        selector.rank(confidences)
        if self.scheduler.lookahead:
            self.scheduler.lookahead.theta = selector.early_share

    def begin_tick(self) -> None:
        """Moves every batch up a stage."""
        entering = self._next
        if entering.settled and entering.run:
            chunks = entering.settled.chunks(entering.run.placeholders)
            for number, chunk in zip(entering.settled.rows, chunks, strict=True):
                entering.work.append(self._issue(entering.placeholders[number].sequence, chunk))
        self.batches = [entering, *self.batches[:-1]]
        self._next = MicroBatch()
        work = (item for batch in self.batches for item in batch.work if not item.stale)
        self.scheduler.stats.ticks += any(item.is_decoding for item in work)

    def _issue(self, sequence: Sequence, chunk: Chunk) -> Work:
        """Counts a filled placeholder as computed, as `Scheduler.issue` does other chunks."""
        cache = self.scheduler.cache
        if sequence.finish_reason:  # The row is already running, so an earlier epoch marks its result as stale.
            return Work(sequence, sequence.epoch - 1, chunk)
        table = sequence.tables[cache]
        assert table.computed == chunk.start and sequence.tokens[chunk.start :] == chunk.tokens
        table.computed = table.tokens_uploaded = chunk.end
        if sequence.committed // cache.block_size > table.published:
            cache.publish(table, sequence.hashes(cache.block_size))
            cache.free_behind_windows([table])
        return Work(sequence, sequence.epoch, chunk)
