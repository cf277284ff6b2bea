"""Filling a standby bank: predicted start times, and the blocks that a batch reserves in its worker's pool."""

from collections.abc import Sequence

from runtime.paged_kv.manager import BlockTable
from runtime.pool.ahead import offered_to
from runtime.pool.state import DRAFT, TARGET, Bank, Item, PoolBatch, PoolRequest, PoolState, Worker

_RESERVED_AHEAD = 128  # Where blocks are ample, a table grows by this many more tokens, and so less often.


class Opportunity:
    """A worker's standby batch, to which a policy adds requests. Times are predictions, in seconds.

    Its methods run twice for every round of every request, so they make few calls, even of `max` and `dict.get`.
    """

    def __init__(self, state: PoolState, worker: Worker, now: float) -> None:
        self.worker = worker
        self.now = now
        self.free_at = worker.free_at(now)  # when the worker will have finished its running batches
        self.specs = state.specs  # by side
        self.spec = state.specs[worker.side]
        self.pool_size = len(state.workers[worker.side])  # how many workers the side has
        self.eligible = offered_to(state, worker)  # the requests to choose from, in the order that they became so
        self.lacked_blocks = False  # whether a request was refused for want of blocks
        self._state = state
        self._side = worker.side
        self._cache = worker.cache
        self._batch = worker.standby
        members = len(self._batch.items) if self._batch else 0
        self.room = self.spec.max_batch - members  # how many more requests the batch can take
        self._depth = max(1, state.depth) if worker.side == DRAFT else 0  # At depth 0, only probes are drafted.
        self._further_positions = self.spec.drafter.further_positions(self._depth) if self._depth else 0
        self._overwrites = self.spec.overwrites
        blocks_of_live_requests = self.spec.host.num_blocks - self.spec.host.num_free
        own_share = blocks_of_live_requests / self.pool_size
        self._has_ample_blocks = state.residency and not self._overwrites and 2 * own_share <= self._cache.num_blocks
        # Copies are close to a latency plus a rate.
        self._latency = self.spec.costs.copy(0)
        self._token_seconds = (self.spec.costs.copy(1024) - self._latency) / 1024

    def _restored_at(self, sources_at: float, tokens: int) -> float:
        """When a restore would end. A batch's copies share one link, so equation 5's maximum is a sum here."""
        start = sources_at if sources_at > self.now else self.now
        return start + self._latency + tokens * self._token_seconds

    def start_alone(self, request: PoolRequest) -> float:
        """When the worker could start `request` by itself (equation 6)."""
        start = request.ready_at if request.ready_at > self.free_at else self.free_at
        tables = request.sequence.tables
        held = tables[self._cache].computed if self._cache in tables and self._state.residency else 0
        if (lacking := request.reached[self._side] - held) > 0:
            return max(start, self._restored_at(request.exported_at[self._side], lacking))
        return start

    def add(self, request: PoolRequest, bound: float = float("inf")) -> bool:
        """Adds `request`, unless it does not fit or the batch would start after a member's `bound` (equation 8)."""
        if request not in self.eligible or not self.room:
            return False
        batch = self._batch or PoolBatch(next(self._state.tickets), self.worker)
        tables = request.sequence.tables
        table = tables[self._cache] if self._cache in tables else None  # noqa: SIM401

        missing = batch.missing
        sources_at = batch.sources_at
        held = table.computed if table and self._state.residency else 0
        if (lacking := request.reached[self._side] - held) > 0:
            missing += lacking
            sources_at = max(sources_at, request.exported_at[self._side])
        inputs_at = request.ready_at if request.ready_at > batch.inputs_at else batch.inputs_at
        bound = bound if bound < batch.bound else batch.bound
        kv_is_late = missing and self._restored_at(sources_at, missing) > bound
        if batch.items and (inputs_at > bound or self.free_at > bound or kv_is_late):
            return False

        if not self._join(request, batch, table):
            return False
        batch.missing = missing
        batch.sources_at = sources_at
        batch.inputs_at = inputs_at
        batch.bound = bound
        if self._batch is None:
            self._batch = batch
            self.worker.batches.append(batch)
        return True

    def _join(self, request: PoolRequest, batch: PoolBatch, table: BlockTable | None) -> bool:
        """Grants a request rows and blocks for the most tokens that its predecessor can return, or returns False."""
        state = self._state
        reached = request.reached[self._side]
        longest = len(request.sequence.tokens)
        if request.running:
            longest += request.running.depth or 1
        if is_verifying := request in state.verifying:  # A verdict adds a token, and then the drafts made for it.
            longest += 1 + state.max_depth
        budget = state.max_tokens - batch.rows
        if batch.items and budget < longest - reached and budget < state.max_depth + 2:
            return False

        tokens = longest + self._further_positions
        if table is None or not state.residency or tokens > table.covered:
            table = self._reserve(request, table, min(tokens, request.limits[self._side]))
        if table is None:
            self.lacked_blocks = True
            return False
        rows = longest - (table.computed if table.computed > reached else reached)
        if follows := is_verifying and self._side == TARGET:
            rows = 1 + state.max_depth
        if not 1 <= rows <= budget:
            rows = max(1, min(budget, rows))

        del self.eligible[request]
        if request in state.eligible[self._side]:
            del state.eligible[self._side][request]
        if request in self.worker.idle:
            del self.worker.idle[request]
        self.worker.pins[request] += 1
        self.room -= 1
        batch.items[request] = request.planned = Item(request, batch, table, rows, self._depth)
        batch.rows += rows
        if request.running:
            batch.waiting += 1
        lacks_kv = table.computed < reached and not follows
        must_wait_for_a_copy = self._overwrites and request.extents[self._side].copies
        if lacks_kv or must_wait_for_a_copy:
            batch.awaiting_restore[request] = None
            batch.bank = Bank.FILLING
        return True

    def _reserve(self, request: PoolRequest, table: BlockTable | None, tokens: int) -> BlockTable | None:
        """A table with blocks for `tokens` positions. It evicts idle requests as needed, whose KV is on the host."""
        cache = self._cache
        sequence = request.sequence
        if table and not self._state.residency:
            if cache.groups.have_windows and request.extents[self._side].copies:
                return None  # The windows must stay where they are until that copy has ended.
            table.rewind()
        cached: Sequence[bytes] = ()
        if cache.prefix_caching and not table:
            cached = cache.cached_prefix(sequence.reusable_hashes(cache.block_size))

        def fits(chunk: int) -> bool:
            needed = cache.missing(table, tokens, chunk) if table else cache.cost(cached, tokens, chunk)
            return needed <= cache.num_free

        ahead = min(tokens + _RESERVED_AHEAD, request.limits[self._side])
        if self._has_ample_blocks and 2 * cache.groups.device_blocks(ahead) <= cache.num_free:
            tokens = ahead
        else:
            # A window could go on with blocks for one position, but room for a whole chunk is worth an eviction.
            while not fits(self._state.max_tokens):
                if self._evict_one(but=request):
                    continue
                if not fits(1):
                    return None
                break
        if table:
            cache.reserve(table, tokens, chunk=1)
            return table
        table = sequence.open_table(cache, cached, tokens)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = table.computed
        return table

    def _evict_one(self, but: PoolRequest) -> bool:
        """Evicts the idle request that ran last, if there is one. Requests take turns, so it will be needed last."""
        victim = next((other for other in reversed(self.worker.idle) if other is not but), None)
        if victim:
            self.worker.release(victim)
            self._state.evictions += 1
        return victim is not None
