"""The pipeline's beat, as a state machine over integers.

On each tick every stage has one batch, and the batches then move up a stage. Without an adapter a sequence waits for
its tokens to come out of the last stage, so the sequences form micro-batches; a drafter's round travels as one chunk.
With an adapter it enters the first stage again on the very next tick, on the same KV.

The next batch is planned while this tick runs. A sequence whose token is on its way gets an *open row*. When the
results come, `settle` only fills those in, and the devices go on; `end_tick` then does the accounts.

    prepare -> plan(ahead=True) -> settle -> end_tick -> begin_tick       or, where it must know the results,
    prepare -> settle -> end_tick -> plan(ahead=False) -> begin_tick
"""

import itertools
import math
from collections import abc, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.engine.masking import forced_tokens_pay, needs_masks
from runtime.engine.scheduling.scheduler import SHORT_PROMPT, Scheduler, Work
from runtime.engine.speculator import Choice, Speculator
from runtime.errors import NO_TOKEN
from runtime.executor.commands import Run, Settle
from runtime.model.chunk import LENGTH_THRESHOLDS, Chunk, EarlyDrafts, SampledTokens
from runtime.pipeline.selection import Selector
from runtime.sequences.sequence import Sequence
from runtime.speculation.guesses import Guess
from runtime.speculation.judge import Hint, Judge

_SHORT_LONE_PROMPT = 256  # as SHORT_PROMPT, with no decoding to keep level for
_LEAST_CHANCE = 1e-9

# For measuring. It gets the position; the adapter's token, logprob and length scores; and the token and logprob used.
DraftListener = Callable[[Sequence, int, tuple[int, float, abc.Sequence[float]], tuple[int, float]], object]


class Results(NamedTuple):
    """What a tick ends with."""

    drafts: EarlyDrafts = EarlyDrafts()  # from the first stage
    draws: SampledTokens = SampledTokens()  # from the last


@dataclass(eq=False, slots=True)
class _EarlyGuess:
    """The adapter's draft of the token that one row will draw."""

    index: int  # among its tick's drafts
    hint: Hint | None
    confidence: float  # the logprobs of the unverified drafts before it; and once it is made, its own too
    forced: abc.Sequence[int]  # by a grammar, from this position on
    adapters_token: int = NO_TOKEN
    weighed: Guess | None = None  # against the hint
    token: int = NO_TOKEN  # that, the hint's, or the forced one
    logprob: float = 0.0
    kept: bool = False


@dataclass(eq=False)
class MicroBatch:
    run: Run | None = None  # None if it has nothing in it
    work: list[Work] = field(default_factory=list)
    guesses: dict[Sequence, _EarlyGuess] = field(default_factory=dict)
    prefill_rows: int = 0


@dataclass(eq=False, slots=True)
class _OpenRow:
    """It takes the last stage's draw, unless that only confirms a draft; and otherwise the first stage's guess."""

    sequence: Sequence
    epoch: int
    draw_index: int | None = None
    drafted: int | None = None  # for the position of that draw
    guess: _EarlyGuess | None = None


class PipelineScheduler:
    def __init__(
        self,
        scheduler: Scheduler,
        stages: int,
        selector: Selector | None,
        length_rules: abc.Sequence[tuple[float, float]] = (),
        judge: Judge | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """`length_rules` has the length predictor's (cut-off, precision) for each threshold."""
        self.scheduler, self.selector, self.length_rules = scheduler, selector, length_rules
        self.judge, self.speculator = judge, speculator
        self.on_draft: DraftListener | None = None
        self.batches = [MicroBatch() for _ in range(stages)]  # by stage
        self._next = MicroBatch()
        self._open_rows: list[_OpenRow] = []
        self._settled: Settle | None = None
        self._choice = Choice()
        self._tickets = itertools.count()

    def lose_all(self) -> None:
        """The executor has lost its KV, and all that was between its stages."""
        self.batches, self._next, self._open_rows = [MicroBatch() for _ in self.batches], MicroBatch(), []
        self.scheduler.lose_all()
        if self.speculator:
            self.speculator.forget_prefixes()

    def prepare(self) -> bool:
        """Begins a step. Returns whether the next batch can be planned before this tick's results."""
        if self.selector:
            self._await_guesses()
        elif self._rounds_need_results():
            return False
        return not self.scheduler.would_preempt(more_tokens=1)  # a victim would lose the token that is on its way

    def _rounds_need_results(self) -> bool:
        """Drafts need the tokens, and a round's verdict may be any number of them."""
        if self.speculator:
            self._choice = self.speculator.choose(self.scheduler.running, len(self.batches))
        ending = self.batches[-1].work
        if self._choice.depth or any(item.chunk.sampled > 1 for item in ending):
            return True
        return forced_tokens_pay([item.sequence for item in ending if item.chunk.sampled and not item.stale])

    def _await_guesses(self) -> None:
        """Works out all that the first stage's drafts will be judged by."""
        unverified: dict[Sequence, float] = defaultdict(float)
        for batch in self.batches[1:-1]:
            for sequence, epoch, _ in batch.work:
                if epoch == sequence.epoch and (guess := batch.guesses.get(sequence)):
                    unverified[sequence] += guess.logprob
        first, judge = self.batches[0], self.judge
        for index, (sequence, epoch, _) in enumerate(item for item in first.work if item.chunk.sampled):
            if epoch == sequence.epoch:
                forced = sequence.forced_from(len(sequence.tokens)) if sequence.constraint else ()
                hint = judge.hint(sequence) if judge and not forced else None
                first.guesses[sequence] = _EarlyGuess(index, hint, unverified.get(sequence, 0.0), forced)

    def _expected_rows(self) -> dict[Sequence, _OpenRow]:
        """For each sequence that this tick may give a token to run, and that has nothing else to."""
        rows: dict[Sequence, _OpenRow] = {}
        for index, (sequence, epoch, _) in enumerate(item for item in self.batches[-1].work if item.chunk.sampled):
            if epoch == sequence.epoch and sequence.committed < sequence.max_len - 1:
                drafted = sequence.tokens[sequence.committed] if sequence.tail else None
                rows[sequence] = _OpenRow(sequence, epoch, index, drafted)
        for sequence, guess in self.batches[0].guesses.items():
            if sequence.room > 0:
                rows.setdefault(sequence, _OpenRow(sequence, sequence.epoch)).guess = guess
        cache = self.scheduler.cache
        return {
            sequence: row for sequence, row in rows.items() if sequence.tables[cache].computed == len(sequence.tokens)
        }

    def _prompt_budget(self, backlog: int) -> int:
        """An equal share with the batches ahead of it, since a tick lasts as long as its slowest stage."""
        ahead = sum(batch.prefill_rows for batch in self.batches[:-1])
        alone = not any(sequence.committed > sequence.prompt_len for sequence in self.scheduler.running)
        return max(math.ceil((backlog + ahead) / len(self.batches)), _SHORT_LONE_PROMPT if alone else SHORT_PROMPT)

    def plan(self, ahead: bool) -> Run | None:
        """The batch that enters next, if there is any work for one."""
        scheduler = self.scheduler
        expected = self._expected_rows() if ahead else {}
        sequences = min(len(scheduler.running) + len(scheduler.waiting), scheduler.max_seqs)
        most_draws = None if self.selector else math.ceil(sequences / len(self.batches))
        plan = scheduler.plan(most_draws, expected, self._prompt_budget)
        self._next, self._open_rows, self._settled = MicroBatch(), [], None
        if not plan:
            return None
        if not self.selector:  # which takes forced tokens as its guesses
            scheduler.add_forced(plan)
        # One that has just made way for another caller, and been admitted again, starts over.
        self._open_rows = [
            row for sequence, row in expected.items() if sequence in plan and sequence.epoch == row.epoch
        ]
        for row in self._open_rows:
            del plan[row.sequence]
        prefill_rows = sum(count for count in plan.values() if count > 1)
        if self.speculator:
            self.speculator.add_drafts(scheduler, plan, self._choice)
        work = scheduler.issue(plan)
        templates = [self._template(row.sequence) for row in self._open_rows]
        masked = needs_masks(work) or any(row.sequence.constraint for row in self._open_rows)
        swaps = scheduler.take_swaps()
        chunks = [item.chunk for item in work]
        run = Run(next(self._tickets), swaps, chunks, open_rows=templates, masked=masked)
        self._next = MicroBatch(run, work, prefill_rows=prefill_rows)
        return run

    def _template(self, sequence: Sequence) -> Chunk:
        """An open row: all of a chunk but its token and position."""
        table = sequence.tables[self.scheduler.cache]
        others = table.for_range(sequence.committed, len(sequence.tokens) + 1) if table.other_groups else ()
        return Chunk((), 0, table.blocks, 1, sequence.rule, other_groups=others)

    def _make_guesses(self, drafts: EarlyDrafts) -> None:
        tokens, logprobs, _ = drafts
        for sequence, guess in self.batches[0].guesses.items():
            guess.adapters_token = token = tokens[guess.index]
            if token == NO_TOKEN or not self.selector:
                continue
            guess.token, guess.logprob = (guess.forced[0], 0.0) if guess.forced else (token, logprobs[guess.index])
            if guess.hint and self.judge:
                guess.weighed = self.judge.weigh(token, math.exp(guess.logprob), guess.hint, sequence.rule.greedy)
                guess.token, guess.logprob = guess.weighed.token, math.log(max(guess.weighed.chance, _LEAST_CHANCE))
            guess.confidence += guess.logprob
            guess.kept = self.selector.keeps(guess.confidence)

    def settle(self, results: Results) -> Settle | None:
        """All that stands between a tick's results and the next tick. None if the next batch has no open rows."""
        self._make_guesses(results.drafts)
        rows, positions, tokens, drawn = [], [], [], results.draws.tokens
        for number, row in enumerate(self._open_rows):
            if row.draw_index is not None and (token := drawn[row.draw_index]) != row.drafted:
                position = row.sequence.committed
            elif row.guess and row.guess.kept:
                position, token = len(row.sequence.tokens), row.guess.token
            else:
                continue
            if token != NO_TOKEN:
                rows.append(number)
                positions.append(position)
                tokens.append(token)
        self._settled = Settle(rows, positions, tokens) if self._open_rows else None
        return self._settled

    def end_tick(self, results: Results) -> list[Sequence]:
        """Call `settle` first. Returns the sequences that gained tokens."""
        first, last = self.batches[0], self.batches[-1]
        guessed = [item for item in first.work if item.sequence in first.guesses]
        advanced = []
        for item, draws in zip(last.work, results.draws.by_chunk([item.chunk for item in last.work]), strict=True):
            if not item.stale and self._verify(item, draws):
                advanced.append(item.sequence)
        if self.selector:
            live = [item for item in guessed if not item.stale and first.guesses[item.sequence].token != NO_TOKEN]
            for item in live:
                self._adopt(item, first.guesses[item.sequence], results.drafts)
            self.selector.rank(first.guesses[item.sequence].confidence for item in live)
            if self.scheduler.lookahead:
                self.scheduler.lookahead.theta = self.selector.early
        return advanced

    def _verify(self, item: Work, draws: SampledTokens) -> bool:
        sequence, _, chunk = item
        if (guess := self.batches[-1].guesses.get(sequence)) and guess.token != NO_TOKEN and self.selector:
            self.selector.observe(
                guess.confidence, guess.token == draws.tokens[0], guess.kept, len(self.scheduler.running)
            )
            if guess.weighed:
                guess.weighed.learn(draws.tokens[0])
        verify = self.speculator.judge.verify if self.speculator else Sequence.verify
        if not verify(sequence, chunk, draws):
            # All its rows behind this one stood on the wrong draft. They run on, and are overwritten.
            sequence.epoch += 1
        if sequence.finish_reason:
            self.scheduler.remove(sequence)
        return bool(draws.tokens or sequence.finish_reason)

    def _adopt(self, item: Work, guess: _EarlyGuess, drafts: EarlyDrafts) -> None:
        sequence = item.sequence
        scores = drafts.length_scores[guess.index] if drafts.length_scores else ()
        if self.on_draft:
            adapters = guess.adapters_token, drafts.logprobs[guess.index], scores
            self.on_draft(sequence, item.chunk.end, adapters, (guess.token, guess.logprob))
        if scores:
            rules = zip(LENGTH_THRESHOLDS, scores, self.length_rules, strict=False)
            said = ((tokens, precision) for tokens, score, (cutoff, precision) in rules if score >= cutoff)
            sequence.ends_within = next(said, (0, 0.0))
        if guess.kept and sequence.room > 0:
            sequence.propose([guess.token])

    def begin_tick(self) -> None:
        """Moves every batch up a stage."""
        if self._settled and self._next.run:
            chunks = self._settled.chunks(self._next.run.open_rows)
            for number, chunk in zip(self._settled.rows, chunks, strict=True):
                self._next.work.append(self._close(self._open_rows[number].sequence, chunk))
        self.batches, self._next = [self._next, *self.batches[:-1]], MicroBatch()
        self._open_rows, self._settled = [], None
        work = (item for batch in self.batches for item in batch.work if not item.stale)
        self.scheduler.stats.ticks += any(item.is_decoding for item in work)

    def _close(self, sequence: Sequence, chunk: Chunk) -> Work:
        """Counts a settled row as issued."""
        cache = self.scheduler.cache
        if sequence.finish_reason:
            return Work(sequence, sequence.epoch - 1, chunk)
        table = sequence.tables[cache]
        assert table.computed == chunk.start and sequence.tokens[chunk.start :] == chunk.tokens
        table.computed = table.tokens_uploaded = chunk.end
        if sequence.committed // cache.block_size > table.published:
            cache.publish(table, sequence.hashes(cache.block_size))
            cache.free_behind_windows([table])
        return Work(sequence, sequence.epoch, chunk)
