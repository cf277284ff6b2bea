"""Filling a standby bank: predicted start times, and the blocks that a batch reserves in its worker's pool."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from runtime.paged_kv.block_pool import BlockTable
from runtime.pool.state import DRAFT, Bank, Batch, Item, Request, Worker

if TYPE_CHECKING:
    from runtime.pool.planner import Planner


class Opening:
    """The planner's side of `policies.Opportunity`."""

    def __init__(self, planner: "Planner", worker: Worker, now: float) -> None:
        self._planner, self._batch = planner, worker.standby
        self.worker, self.now, self.free_at = worker, now, worker.free_at(now)
        self.spec, self.specs = planner.specs[worker.stage], planner.specs
        self.pool_size = len(planner.workers[worker.stage])
        self.eligible: Collection[Request] = planner.eligible[worker.stage]
        # Copies are close to a latency plus a rate, and this is asked for every candidate.
        self._latency = self.spec.copy_cost(0)
        self._token_seconds = (self.spec.copy_cost(1024) - self._latency) / 1024

    @property
    def room(self) -> int:
        return self.spec.max_batch - (len(self._batch.items) if self._batch else 0)

    def _missing(self, request: Request) -> int:
        """The tokens that would be restored. Only what the worker lacks counts."""
        table = request.sequence.tables.get(self.worker.pool) if self._planner.residency else None
        return max(0, request.reached[self.worker.stage] - (table.computed if table else 0))

    def _start(self, inputs_at: float, sources_at: float, missing: int) -> float:
        """Equation 6. A batch's copies share one link, so equation 5's maximum over requests is a sum here."""
        kv_at = max(self.now, sources_at) + self._latency + missing * self._token_seconds if missing else 0.0
        return max(self.free_at, inputs_at, kv_at)

    def start_alone(self, request: Request) -> float:
        return self._start(request.ready_at, request.exported_at[self.worker.stage], self._missing(request))

    def add(self, request: Request, bound: float = float("inf")) -> bool:
        planner, worker, stage = self._planner, self.worker, self.worker.stage
        batch = self._batch or Batch(planner.next_batch_id, worker)
        if request not in self.eligible or len(batch.items) >= self.spec.max_batch:
            return False
        missing = self._missing(request)
        inputs_at, bound = max(batch.inputs_at, request.ready_at), min(batch.bound, bound)
        sources_at = max(batch.sources_at, request.exported_at[stage]) if missing else batch.sources_at
        if batch.items and self._start(inputs_at, sources_at, batch.missing + missing) > bound:
            return False

        # Its predecessor may not have ended, so this reserves for the most that it can come back with.
        sequence, depth = request.sequence, planner.depth if stage == DRAFT else 0
        longest = len(sequence.tokens) + (request.running.depth or 1 if request.running else 0)
        tokens = min(longest + max(0, depth - 1), sequence.max_len - 1, self.spec.context)
        budget = planner.max_tokens - batch.rows
        if batch.items and budget < min(longest - request.reached[stage], planner.max_depth + 2):
            return False
        if (table := self._reserve(request, tokens)) is None:
            return False
        rows = max(1, min(budget, longest - max(table.computed, request.reached[stage])))

        if self._batch is None:
            self._batch, planner.next_batch_id = batch, batch.id + 1
            worker.batches.append(batch)
        batch.items[request] = request.planned = Item(request, batch, table, rows, depth)
        batch.bank, batch.inputs_at, batch.sources_at, batch.bound = Bank.FILLING, inputs_at, sources_at, bound
        batch.rows += rows
        batch.missing += missing
        batch.waiting += request.running is not None
        batch.unsourced += 1
        del planner.eligible[stage][request]
        return True

    def _reserve(self, request: Request, tokens: int) -> BlockTable | None:
        """Pins blocks for `tokens` positions, evicting idle requests as needed: their KV is on the host."""
        worker, pool, sequence = self.worker, self.worker.pool, request.sequence
        table = sequence.tables.get(pool)
        cached = []
        if pool.prefix_caching and not table:
            cached = pool.cached_prefix(sequence.reusable_hashes(pool.block_size))
        while (pool.missing(table, tokens) if table else pool.cost(cached, tokens)) > pool.num_free:
            if (victim := next((other for other in worker.idle if other is not request), None)) is None:
                return None
            del worker.idle[victim]
            pool.release(victim.sequence.tables.pop(pool))
            self._planner.evictions += 1
        if table:
            pool.reserve(table, tokens)
        else:
            table = sequence.tables[pool] = pool.open(cached, tokens)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = table.computed
        if not self._planner.residency:
            table.computed = 0
        worker.idle.pop(request, None)
        worker.pins[request] = worker.pins.get(request, 0) + 1
        return table
