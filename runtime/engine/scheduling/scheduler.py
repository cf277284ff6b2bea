"""Continuous batching over one block pool. Integers only: no tensors, clock or I/O.

There are no phases. Each sequence has a computed count that chases its token count. The difference is its *gap*, and
a step spends a token budget on closing the gaps. A plan counts as computed once issued: every stage runs its work in
order, so later work may read, or reuse the blocks of, work still in flight.
"""

from collections import abc
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.engine.protocol import EngineStats
from runtime.engine.scheduling.lookahead import Lookahead
from runtime.engine.scheduling.waiting import WaitingQueue
from runtime.executor.commands import CopyKV
from runtime.model.chunk import Chunk
from runtime.paged_kv.manager import BlockTable, KVCacheManager
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import DepthChoice
from runtime.speculation.speculator import Speculator

SHORT_PROMPT = 64  # Splitting a prompt of up to this many tokens would save no time, and only delay its answer.


class Work(NamedTuple):
    """A sequence's chunk, and the epoch under which it was issued."""

    sequence: Sequence
    epoch: int
    chunk: Chunk

    @property
    def stale(self) -> bool:
        return self.epoch != self.sequence.epoch

    @property
    def is_decoding(self) -> bool:
        return self.chunk.start >= self.sequence.prompt_len


def share_budget(gaps: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
    """Shares out a token budget. The most urgent prompts go first, and leave the less urgent up to an eighth."""
    if sum(gaps.values()) <= budget:
        return gaps
    prompts = [sequence for sequence, gap in gaps.items() if gap > 1]
    top_priority = min(sequence.priority for sequence in prompts or gaps)
    urgent = {sequence: gap for sequence, gap in gaps.items() if sequence.priority <= top_priority}
    others = {sequence: gap for sequence, gap in gaps.items() if sequence.priority > top_priority}
    left_for_others = min(sum(others.values()), budget // 8)
    shares = _smallest_first(urgent, budget - left_for_others)
    return shares | _smallest_first(others, budget - sum(shares.values()))


def _smallest_first(gaps: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
    """Shares out a token budget, to the smallest gaps first. The oldest prompt gets half of what decoding leaves."""
    if sum(gaps.values()) <= budget:
        return gaps
    prompts = [sequence for sequence, gap in gaps.items() if gap > 1]
    shares = dict.fromkeys(gaps, 0)
    if prompts:
        after_decoding = max(0, budget - (len(gaps) - len(prompts)))
        shares[prompts[0]] = min(gaps[prompts[0]], (after_decoding + 1) // 2)
        budget -= shares[prompts[0]]
    for sequence in sorted(gaps, key=gaps.__getitem__):
        more = min(gaps[sequence] - shares[sequence], budget)
        shares[sequence] += more
        budget -= more
    return {sequence: share for sequence, share in shares.items() if share}


@dataclass
class Scheduler:
    cache: KVCacheManager
    max_seqs: int
    max_tokens: int
    stats: EngineStats
    lookahead: Lookahead | None = None
    speculator: Speculator = field(default_factory=Speculator)

    def __post_init__(self) -> None:
        self.capacity = self.cache.capacity
        self.waiting = WaitingQueue(self.max_seqs)
        self.running: list[Sequence] = []  # oldest first
        self._lost_positions: dict[Sequence, int] = {}  # Each preempted sequence had computed this many.
        self._caches = {self.cache}  # A drafter's cache joins once a sequence has used it.

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self.cache in sequence.tables:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
            self._lost_positions.pop(sequence, None)
        if not self.running:
            for cache in self._caches:
                cache.check_accounts()

    def would_preempt(self, more_tokens: int = 0) -> bool:
        """Whether the running sequences have outgrown the pool, or would with that many more each."""
        cache = self.cache
        if cache.num_free >= len(self.running) * len(cache.groups):
            return False
        missing = (
            cache.missing(each.tables[cache], len(each.tokens) + more_tokens, chunk=1 + more_tokens)
            for each in self.running
        )
        return sum(missing) > cache.num_free

    def admits_none(self) -> bool:
        """Whether it is sure that the next plan would start no sequence."""
        if not (first := self.waiting.next_in_turn()):
            return True
        return len(self.running) == self.max_seqs and not self.waiting.makes_way_for(first)

    def plan(
        self,
        most_sampling: int | None = None,
        expecting: Container[Sequence] = (),
        prompt_budget: Callable[[int], int] | None = None,
    ) -> dict[Sequence, int]:
        """Chooses the next batch and reserves its blocks: how many tokens each sequence computes.

        `most_sampling` limits the batch's sequences, not counting prompts that are too long to end in it.
        Each of `expecting` gets a row for a token that is not known yet.
        `prompt_budget` limits the rows of long prompts, given how many of those wait.
        """
        if self.lookahead:
            self.lookahead.tick()
        preemptions = self.stats.preemptions
        gaps = self._gaps_of_running(most_sampling or self.max_seqs, expecting)
        has_preempted = self.stats.preemptions > preemptions
        if not has_preempted or self.waiting.outranks_a_running_one():
            self._admit(gaps, most_sampling)
        budget = self.max_tokens
        if prompt_budget and (backlog := sum(gap for gap in gaps.values() if gap > SHORT_PROMPT)):
            short_gaps = sum(gaps.values()) - backlog
            budget = min(budget, short_gaps + prompt_budget(backlog))
        plan = share_budget(gaps, budget)
        for sequence, count in plan.items():
            if count > 1:  # A chunk ends sooner where a state is to be saved, or a window runs out of blocks.
                table = sequence.tables[self.cache]
                plan[sequence] = self.cache.chunk_end(table, table.computed + count) - table.computed
        return plan

    def _gaps_of_running(self, places: int, expecting: Container[Sequence]) -> dict[Sequence, int]:
        """The tokens that each running sequence has yet to compute, with blocks. At most `places` will sample."""
        gaps: dict[Sequence, int] = {}
        for sequence in list(self.running):
            if not sequence.tables:  # The sequence has just been preempted.
                continue
            tokens = len(sequence.tokens) + (sequence in expecting)
            gap = tokens - sequence.tables[self.cache].computed
            may_sample = gap <= self.max_tokens
            if not gap or (may_sample and not places):
                continue
            if self._make_room(sequence, min(tokens, sequence.max_len - 1), gaps):
                gaps[sequence] = gap
                places -= may_sample
        return gaps

    def add_forced(self, plan: dict[Sequence, int]) -> None:
        """Lengthens the tails and the plan by the tokens that grammars force. They take only spare rows and blocks."""
        budget = self.max_tokens - sum(plan.values())
        for sequence in [each for each in plan if each.constraint and not each.tail]:
            table = sequence.tables[self.cache]
            if table.computed + plan[sequence] != sequence.committed:  # This chunk stops short of the last token.
                continue
            forced = sequence.forced_from(sequence.committed)[: min(budget, self.cache.most_rollback)]
            if forced and self.cache.reserve(table, sequence.committed + len(forced)):
                self.speculator.join(sequence, forced=forced)
                plan[sequence] += len(forced)
                budget -= len(forced)

    def add_drafts(self, plan: dict[Sequence, int], choice: DepthChoice) -> None:
        """Lengthens the tails and the plan by a round's drafts. It waits for the drafter."""
        rows = sum(plan.values())
        wanted = self.speculator.wanted_drafts(self.may_draft(plan), choice) if choice.depth else {}
        allowed = self.allow_drafts(wanted, rows)
        self.speculator.draft(allowed, rows, choice)
        for sequence in allowed:
            plan[sequence] += sequence.tail

    def may_draft(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        return [sequence for sequence in sequences if self._awaits_a_round(sequence)]

    def _awaits_a_round(self, sequence: Sequence) -> bool:
        """Whether the sequence is past its prompt, has no tail, and has KV for all but its last token.

        While it resumes, some of that KV may be on the host or between stages, where a head cannot read features.
        """
        computed = sequence.tables[self.cache].computed
        is_decoding = computed == sequence.committed - 1 >= sequence.prompt_len
        return is_decoding and not (sequence.tail or sequence.is_resuming)

    def allow_drafts(self, wanted: dict[Sequence, int], rows: int) -> dict[Sequence, int]:
        """How many drafts each sequence may add to a batch of `rows`. Drafts take only spare rows and blocks."""
        allowed = {}
        budget = self.max_tokens - rows
        for sequence, depth in wanted.items():
            count = min(depth, sequence.room, budget)
            if count > 0 and self.cache.reserve(sequence.tables[self.cache], len(sequence.tokens) + count):
                allowed[sequence] = count
                budget -= count
        return allowed

    def issue(self, plan: dict[Sequence, int]) -> list[Work]:
        """Turns a plan into chunks, whose positions count as computed from now on."""
        work = []
        for sequence, count in plan.items():
            table = sequence.tables[self.cache]
            chunk = sequence.chunk(table.computed, table.computed + count, table)
            work.append(Work(sequence, sequence.epoch, chunk))
            table.computed += count
            self.cache.publish(table, sequence.hashes(self.cache.block_size))
        if not self.cache.groups.keep_all:
            tables = [sequence.tables[self.cache] for sequence in plan]
            self.cache.chunks_sent(tables)
            self.cache.free_behind_windows(tables)
        return work

    def _make_room(self, sequence: Sequence, tokens: int, gaps: dict[Sequence, int]) -> bool:
        """Preempts others until `sequence` has blocks for `tokens`. False if it was itself the last in turn."""
        while not self.cache.reserve(sequence.tables[self.cache], tokens, chunk=1):
            victim = self.waiting.last_in_turn()
            gaps.pop(victim, None)
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    @property
    def has_swaps(self) -> bool:
        return False

    def take_swaps(self) -> list[CopyKV]:
        """The copies that each stage must make, in order, before the work that was last issued."""
        return []

    def forget_prefixes(self) -> None:
        self.cache.forget_prefixes()
        if self.speculator.proposer:
            self.speculator.proposer.forget_prefixes()

    def preempt_all(self) -> None:
        """Restarts every sequence from its committed tokens, after the executor has lost its KV."""
        for sequence in reversed(list(self.running)):
            self._send_back(sequence)
        self.forget_prefixes()
        self.stats.worker_restarts += 1

    def _preempt(self, sequence: Sequence) -> None:
        self.stats.preemptions += 1
        self._send_back(sequence)

    def _send_back(self, sequence: Sequence) -> None:
        self._lost_positions[sequence] = min(sequence.tables[self.cache].computed, sequence.committed - 1)
        self._stop_running(sequence)
        self.waiting.put_back(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.waiting.free_slot(sequence)
        sequence.epoch += 1
        sequence.is_resuming = True
        sequence.drop_tail()
        sequence.ngrams.clear()
        self.cache.publish(sequence.tables[self.cache], sequence.hashes(self.cache.block_size))
        for cache, table in sequence.tables.items():
            cache.release(table)
        self._caches.update(sequence.tables)
        sequence.tables.clear()

    def _admit(self, gaps: dict[Sequence, int], most_sampling: int | None) -> None:
        """Starts waiting sequences and adds their gaps. All of a sequence's tokens must fit for it to start.

        A sequence that should wait is passed over, alone or with all of its caller's, so that others can still start.
        """
        cache = self.cache
        passed: set[Hashable] = set()
        while len(passed) <= 2 * self.max_seqs and (sequence := self.waiting.next_in_turn(passed)):
            if len(self.running) == self.max_seqs and not self.waiting.makes_way_for(sequence):
                return
            backlog = sum(gap for each, gap in gaps.items() if each.priority <= sequence.priority)
            if self.max_tokens <= backlog < 2 * self.max_tokens:  # This step is full, and the next has room.
                return
            hashes = sequence.reusable_hashes(cache.block_size)
            cached = cache.cached_prefix(hashes)
            gap = len(sequence.tokens) - len(cached) * cache.block_size
            if self._being_computed(hashes, len(cached)):
                passed.add(sequence if len(passed) < self.max_seqs else sequence.caller)
            elif backlog >= self.max_tokens and not self._overtakes(sequence, gap, gaps):
                passed.add(sequence.caller)
            elif not (self._has_place(sequence, gaps, most_sampling) and self._try_to_start(sequence, cached, gaps)):
                return

    def _being_computed(self, hashes: list[bytes], index: int) -> bool:
        """Whether a running sequence is about to fill block `index`, which can then be shared, as by `n` samples."""
        if not self.cache.prefix_caching or index == len(hashes):
            return False
        cache = self.cache
        size = cache.block_size
        return any(cache.will_publish(other.tables[cache], other.hashes(size), hashes, index) for other in self.running)

    def _overtakes(self, sequence: Sequence, gap: int, gaps: dict[Sequence, int]) -> bool:
        """Whether the sequence is far shorter than a prompt under way, and would get a share of this step."""
        is_far_shorter = 2 * gap <= max(gaps.values())
        return is_far_shorter and sequence in share_budget(gaps | {sequence: gap}, self.max_tokens)

    def _has_place(self, sequence: Sequence, gaps: dict[Sequence, int], most_sampling: int | None) -> bool:
        """Whether the batch that is being planned can take one more sequence."""
        if most_sampling is None or self.waiting.makes_way_for(sequence):
            return True
        return sum(gap <= self.max_tokens for gap in gaps.values()) < most_sampling

    def _try_to_start(self, sequence: Sequence, cached: abc.Sequence[bytes], gaps: dict[Sequence, int]) -> bool:
        """Starts the sequence if there is a slot and blocks for it. It may take them from those that make way."""
        cache = self.cache
        tokens = len(sequence.tokens)
        while len(self.running) == self.max_seqs or (new_blocks := cache.cost(cached, tokens)) > cache.num_free:
            if not (victim := self.waiting.makes_way_for(sequence)):
                return False
            gaps.pop(victim, None)
            self._preempt(victim)
            cached = cache.cached_prefix(sequence.reusable_hashes(cache.block_size))  # A swap may have evicted some.
        if self.lookahead:
            may_wait = not self.waiting.makes_way_for(sequence)
            if may_wait and not self.lookahead.allows(sequence, new_blocks, self.running, cache):
                return False
            self.lookahead.admitted()
        gaps[sequence] = tokens - self._start(sequence, cached).computed
        return True

    def _start(self, sequence: Sequence, cached: abc.Sequence[bytes]) -> BlockTable:
        table = self._open_table(sequence, cached)
        self.waiting.give_slot(sequence)
        self.running.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = table.computed
        self.stats.recomputed_tokens += max(0, self._lost_positions.pop(sequence, 0) - table.computed)
        return table

    def _open_table(self, sequence: Sequence, cached: abc.Sequence[bytes]) -> BlockTable:
        return sequence.open_table(self.cache, cached, len(sequence.tokens))
