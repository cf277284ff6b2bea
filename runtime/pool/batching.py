"""Filling a standby bank: predicted start times, and the blocks that a batch reserves in its worker's pool."""

from typing import TYPE_CHECKING

from runtime.paged_kv.block_pool import BlockTable
from runtime.pool.state import DRAFT, Bank, Batch, Item, Request, Worker

if TYPE_CHECKING:
    from runtime.pool.planner import Planner


class Opening:
    """The planner's side of `policies.Opportunity`.

    It runs twice for every round of every request, so it compares where `max` would read better.
    """

    def __init__(self, planner: "Planner", worker: Worker, now: float) -> None:
        self._planner, self._batch, self._stage, self._pool = planner, worker.standby, worker.stage, worker.pool
        self.worker, self.now, self.free_at = worker, now, worker.free_at(now)
        self.spec, self.specs = planner.specs[worker.stage], planner.specs
        self.pool_size = len(planner.workers[worker.stage])
        self.eligible = planner.eligible[worker.stage]
        self.lacked_blocks = False
        self._depth = max(1, planner.depth) if worker.stage == DRAFT else 0  # at depth 0, only probes are drafted
        # Copies are close to a latency plus a rate.
        self._latency = self.spec.copy_cost(0)
        self._token_seconds = (self.spec.copy_cost(1024) - self._latency) / 1024

    @property
    def room(self) -> int:
        return self.spec.max_batch - (len(self._batch.items) if self._batch else 0)

    def _restored_at(self, sources_at: float, tokens: int) -> float:
        """A batch's copies share one link, so equation 5's maximum over requests is a sum here."""
        return (sources_at if sources_at > self.now else self.now) + self._latency + tokens * self._token_seconds

    def start_alone(self, request: Request) -> float:
        """Equation 6. Only the KV that the worker lacks counts."""
        start = request.ready_at if request.ready_at > self.free_at else self.free_at
        table = request.sequence.tables.get(self._pool)
        missing = request.reached[self._stage] - (table.computed if table and self._planner.residency else 0)
        if missing > 0 and (restored_at := self._restored_at(request.exported_at[self._stage], missing)) > start:
            return restored_at
        return start

    def add(self, request: Request, bound: float = float("inf")) -> bool:
        planner, stage, sequence = self._planner, self._stage, request.sequence
        batch = self._batch or Batch(planner.next_batch_id, self.worker)
        if request not in self.eligible or len(batch.items) >= self.spec.max_batch:
            return False

        # Equation 8: with it, the batch must start within every member's bound.
        table, reached = sequence.tables.get(self._pool), request.reached[stage]
        lacking = reached - (table.computed if table and planner.residency else 0)
        missing, sources_at = batch.missing, batch.sources_at
        if lacking > 0:
            missing, sources_at = missing + lacking, max(sources_at, request.exported_at[stage])
        inputs_at = request.ready_at if request.ready_at > batch.inputs_at else batch.inputs_at
        bound = bound if bound < batch.bound else batch.bound
        too_late = (
            inputs_at > bound or self.free_at > bound or (missing and self._restored_at(sources_at, missing) > bound)
        )
        if too_late and batch.items:
            return False

        # Its predecessor may not have ended, so this reserves for the most that it can come back with.
        running, depth = request.running, self._depth
        longest = len(sequence.tokens) + (running.depth or 1 if running else 0)
        budget = planner.max_tokens - batch.rows
        if batch.items and budget < longest - reached and budget < planner.max_depth + 2:
            return False
        tokens = longest + depth - 1 if depth else longest
        if table is None or not planner.residency or tokens > len(table.blocks) * self._pool.block_size:
            table = self._reserve(request, table, min(tokens, request.limits[stage]))
        if table is None:
            self.lacked_blocks = True
            return False
        rows = longest - (table.computed if table.computed > reached else reached)
        if not 1 <= rows <= budget:
            rows = max(1, min(budget, rows))

        if self._batch is None:
            self._batch, planner.next_batch_id = batch, batch.id + 1
            self.worker.batches.append(batch)
        self.worker.idle.pop(request, None)
        self.worker.pins[request] = self.worker.pins.get(request, 0) + 1
        batch.items[request] = request.planned = Item(request, batch, table, rows, depth)
        batch.inputs_at, batch.sources_at, batch.bound = inputs_at, sources_at, bound
        batch.rows += rows
        batch.missing = missing
        batch.waiting += running is not None
        if table.computed < reached or (self.spec.host.cells and request.exports[stage]):
            batch.unsourced[request], batch.bank = None, Bank.FILLING
        del self.eligible[request]
        return True

    def _reserve(self, request: Request, table: BlockTable | None, tokens: int) -> BlockTable | None:
        """Blocks for `tokens` positions. It evicts idle requests as needed: their KV is on the host."""
        worker, pool, sequence = self.worker, self._pool, request.sequence
        if table and self._planner.residency and pool.reserve(table, tokens):
            return table
        cached = []
        if pool.prefix_caching and not table:
            cached = pool.cached_prefix(sequence.reusable_hashes(pool.block_size))
        while (pool.missing(table, tokens) if table else pool.cost(cached, tokens)) > pool.num_free:
            # Requests take turns, so the one that ran last is the one that will be needed last.
            if (victim := next((other for other in reversed(worker.idle) if other is not request), None)) is None:
                return None
            del worker.idle[victim]
            pool.release(victim.sequence.tables.pop(pool))
            self._planner.evictions += 1
        if table:
            pool.reserve(table, tokens)
        else:
            table = sequence.open_table(pool, cached, tokens)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = table.computed
        if not self._planner.residency:
            table.computed = 0
        return table
