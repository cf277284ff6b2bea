"""Continuous batching over one block pool. Integers only: no tensors, clock or I/O.

There are no phases. Each sequence has a computed count that chases its token count, and a step spends a
token budget on closing the gaps, oldest sequence first. A schedule counts as computed once issued: every
stage runs its work in order, so later work may read, or reuse the blocks of, work still in flight.
"""

from collections import deque
from typing import NamedTuple

from runtime.engine.lookahead import Lookahead
from runtime.engine.protocol import EngineStats
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Chunk
from runtime.paged_kv.block_pool import BlockPool


class Work(NamedTuple):
    sequence: Sequence
    epoch: int
    chunk: Chunk

    @property
    def stale(self) -> bool:
        return self.epoch != self.sequence.epoch


class Scheduler:
    def __init__(
        self, pool: BlockPool, max_seqs: int, max_tokens: int, stats: EngineStats, lookahead: Lookahead | None = None
    ) -> None:
        self.pool, self.max_seqs, self.max_tokens, self.stats = pool, max_seqs, max_tokens, stats
        self.lookahead = lookahead
        self.capacity = pool.num_blocks * pool.block_size
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._lost: dict[Sequence, int] = {}  # positions that a preempted sequence had computed

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self.pool in sequence.tables:
            self._stop_running(sequence)
        else:
            self.waiting.remove(sequence)
            self._lost.pop(sequence, None)

    def plan(self, most_seqs: int | None = None) -> dict[Sequence, int]:
        """Chooses the next batch and reserves its blocks: how many tokens each sequence computes."""
        plan: dict[Sequence, int] = {}
        if self.lookahead:
            self.lookahead.tick()
        budget, most_seqs, preemptions = self.max_tokens, most_seqs or self.max_seqs, self.stats.preemptions
        for sequence in self.running:  # preemption takes from the list's end, so never one already planned
            count = min(len(sequence.tokens) - sequence.tables[self.pool].computed, budget)
            if count and len(plan) < most_seqs and self._make_room(sequence):
                plan[sequence] = count
                budget -= count
        while self.waiting and budget and len(plan) < most_seqs and self.stats.preemptions == preemptions:
            sequence = self.waiting[0]
            if not self._admit(sequence, plan):
                break
            plan[sequence] = min(len(sequence.tokens) - sequence.tables[self.pool].computed, budget)
            budget -= plan[sequence]
        return plan

    def allow_drafts(self, plan: dict[Sequence, int], depth: int, only: Sequence | None = None) -> dict[Sequence, int]:
        """How many drafts each decoding sequence may add. Drafts take only spare budget and spare blocks."""
        allowed, budget = {}, self.max_tokens - sum(plan.values())
        for sequence in plan:
            table, count = sequence.tables[self.pool], min(depth, sequence.room, budget)
            decoding = table.computed == sequence.committed - 1 >= sequence.prompt_len
            if (
                decoding
                and count > 0
                and only in (None, sequence)
                and self.pool.reserve(table, len(sequence.tokens) + count)
            ):
                allowed[sequence] = count
                budget -= count
        return allowed

    def issue(self, plan: dict[Sequence, int]) -> list[Work]:
        work = []
        for sequence, count in plan.items():
            table = sequence.tables[self.pool]
            work.append(
                Work(sequence, sequence.epoch, sequence.chunk(table.computed, table.computed + count, table.blocks))
            )
            table.computed += count
            self.pool.publish(table, sequence.hashes(self.pool.block_size))
        return work

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts the youngest sequences until `sequence` fits. False if it was itself the youngest."""
        while not self.pool.reserve(sequence.tables[self.pool], len(sequence.tokens)):
            victim = self.running[-1]
            self._preempt(victim)
            if victim is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self.stats.preemptions += 1
        self._lost[sequence] = min(sequence.tables[self.pool].computed, sequence.committed - 1)
        self._stop_running(sequence)
        self.waiting.appendleft(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        sequence.epoch += 1
        sequence.drop_tail()
        for pool, table in sequence.tables.items():
            pool.publish(table, sequence.hashes(pool.block_size))
            pool.release(table)
        sequence.tables.clear()

    def _admit(self, sequence: Sequence, plan: dict[Sequence, int]) -> bool:
        """Starts the head of the queue if all its tokens fit, so that a prefill is never preempted by itself."""
        if len(self.running) == self.max_seqs:
            return False
        hashes = sequence.reusable_hashes(self.pool.block_size)
        cached = self.pool.cached_prefix(hashes)
        if self._being_computed(hashes, len(cached), plan) or not self._may_start(sequence, cached):
            return False
        table = sequence.tables[self.pool] = self.pool.open(cached, len(sequence.tokens))
        self.running.append(self.waiting.popleft())
        self._started(sequence)
        if self.lookahead:
            self.lookahead.admitted()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = table.computed
        self.stats.recomputed_tokens += max(0, self._lost.pop(sequence, 0) - table.computed)
        return True

    def _may_start(self, sequence: Sequence, cached: list[int]) -> bool:
        cost = self.pool.cost(cached, len(sequence.tokens))
        return cost <= self.pool.num_free and (
            not self.lookahead or self.lookahead.allows(sequence, cost, self.running, self.pool)
        )

    def _started(self, sequence: Sequence) -> None:
        """Called once an admitted sequence has its blocks."""

    def _being_computed(self, hashes: list[bytes], index: int, plan: dict[Sequence, int]) -> bool:
        """Whether this very step fills block `index`, as for a request's samples. A step later it can be shared."""
        if not self.pool.prefix_caching or index == len(hashes):
            return False
        wanted, size = hashes[index : index + 1], self.pool.block_size
        return any(count > 1 and other.hashes(size)[index : index + 1] == wanted for other, count in plan.items())
