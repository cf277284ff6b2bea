"""Where every request stands in a pool. The planner's parts share this, and nothing else."""

from collections.abc import Iterable, Sequence

from runtime.engine.protocol import EngineStats
from runtime.pool.state import PoolBatch, PoolRequest, SideSpec, Worker


class Board:
    def __init__(
        self,
        specs: Sequence[SideSpec],
        workers: Sequence[Sequence[Worker]],
        max_tokens: int,
        max_depth: int,
        residency: bool,
    ) -> None:
        """`specs` and `workers` are by side. `max_tokens` bounds a forward's rows."""
        self.specs = specs
        self.workers = workers
        self.max_tokens = max(max_tokens, max_depth + 2)
        self.max_depth = max_depth
        self.residency = residency
        # The tuner sets these three.
        self.depth = max_depth
        self.least_chance: float | None = None  # that pays for a draft's row, if each request has its own depth
        self.probes = 0  # requests that may still be drafted for while the depth is 0

        self.eligible: tuple[dict[PoolRequest, None], ...] = ({}, {})  # by side, in the order that they became so
        self.changes = 0  # to who is eligible, and to when they are ready
        self.next_batch_id = 0
        self.evictions = 0
        self.stats = EngineStats()

    def unpin(self, worker: Worker, requests: Iterable[PoolRequest]) -> None:
        """A batch or a copy lets go of their blocks. With residency, the KV stays until its space is needed."""
        pins = worker.pins
        for request in requests:
            if (others := pins.pop(request) - 1) > 0:
                pins[request] = others
            elif self.residency and not request.ended:
                worker.idle[request] = None
                if worker.cache.groups.have_windows:
                    worker.cache.free_behind_windows([request.sequence.tables[worker.cache]])
            else:
                worker.release(request)

    def retire(self, batch: PoolBatch) -> None:
        """Frees its bank."""
        batch.worker.batches.remove(batch)
        self.unpin(batch.worker, batch.items)

    def unplan(self, request: PoolRequest) -> None:
        """Takes it out of its standby batch, if it is in one."""
        item, request.planned = request.planned, None
        if item is None:
            return
        batch = item.batch
        del batch.items[request]
        batch.rows -= item.rows
        if request.running:
            batch.waiting -= 1
        batch.unsourced.pop(request, None)
        self.unpin(batch.worker, (request,))
        if not batch.items:
            batch.worker.batches.remove(batch)

    def withdraw(self, request: PoolRequest) -> None:
        """It is no longer planned, or eligible."""
        self.unplan(request)
        self.eligible[request.side].pop(request, None)
        self.changes += 1

    def send_to(self, side: int, request: PoolRequest) -> None:
        self.withdraw(request)
        request.side = side
        self.eligible[side][request] = None
