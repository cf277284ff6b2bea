"""Preemption by swapping to the host store, where that is cheaper than computing the KV again."""

import itertools
from functools import partial
from typing import NamedTuple

import torch

from runtime.engine.costs import CostCurve, fastest
from runtime.engine.lookahead import Lookahead
from runtime.engine.protocol import EngineStats
from runtime.engine.scheduler import Scheduler
from runtime.engine.sequence import Sequence
from runtime.engine.trace import Trace
from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.extents import Extent, Extents
from runtime.workers.migration import MigratingCache


class Swap(NamedTuple):
    to_host: bool
    extent: Extent
    blocks: list[int]
    length: int  # to write back, or that the blocks already have


class SwappingScheduler(Scheduler):
    """Host space is taken when a sequence is swapped out. What a full store cannot hold is computed again."""

    def __init__(
        self,
        pool: BlockPool,
        max_seqs: int,
        max_tokens: int,
        stats: EngineStats,
        lookahead: Lookahead | None,
        host: Extents,
        compute_cost: CostCurve,
        copy_cost: CostCurve,
    ) -> None:
        """The curves give seconds by tokens."""
        super().__init__(pool, max_seqs, max_tokens, stats, lookahead)
        self.host, self.compute_cost, self.copy_cost = host, compute_cost, copy_cost
        self.swaps: list[Swap] = []  # to be done, in order, before the step that was last planned
        self._extents: dict[Sequence, Extent] = {}

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        if extent := self._extents.pop(sequence, None):
            self.host.release(extent)

    def _started(self, sequence: Sequence) -> None:
        extent, table = self._extents.get(sequence), sequence.tables[self.pool]
        if extent and extent.valid > table.computed:
            self.swaps.append(Swap(False, extent, table.blocks, table.computed))
            table.computed = extent.valid

    def _preempt(self, sequence: Sequence) -> None:
        extent, table = self._extents.setdefault(sequence, Extent()), sequence.tables[self.pool]
        # A prompt position whose logprob is still missing has to be computed again.
        length = min(table.computed, (sequence.unscored_from or sequence.committed) - 1)
        unsaved = length - extent.valid
        # The host's part is restored either way. Recomputed rows ride in a forward that would run anyway.
        pays = unsaved > 0 and 2 * self.copy_cost(unsaved) < self.compute_cost(1 + unsaved) - self.compute_cost(1)
        if pays and self.host.grow(extent, length):
            self.swaps.append(Swap(True, extent, table.blocks, length))
        super()._preempt(sequence)


def run_swaps(scheduler: SwappingScheduler, cache: MigratingCache, trace: Trace) -> None:
    """The step that follows reuses the blocks written back, and reads those restored, so it waits."""
    swaps, scheduler.swaps = scheduler.swaps, []
    # The two directions are not ordered, and a restore may be into blocks that were just swapped out.
    for to_host, run in itertools.groupby(swaps, key=lambda swap: swap.to_host):
        start = cache.write_back if to_host else cache.restore
        for copy in [start(extent, blocks, length) for _, extent, blocks, length in run]:
            copy.wait()
            scheduler.stats.d2h_bytes += copy.bytes * to_host
            scheduler.stats.h2d_bytes += copy.bytes * (not to_host)
            trace.span("copies", "D2H" if to_host else "H2D", copy.started or 0, copy.seconds or 0, bytes=copy.bytes)


def measure_copies(cache: MigratingCache) -> CostCurve:
    """A write-back's seconds by tokens. The store must be empty."""
    store, size = cache.store, cache.store.block_size
    blocks = max(1, min(len(cache.tensor), store.num_blocks, 2**24 // store.layout.block_bytes))
    extent = store.reserve(blocks * size)
    assert extent is not None

    def write_back(tokens: int) -> None:
        extent.roll_back(0)
        cache.write_back(extent, range(blocks), tokens).wait()

    curve = CostCurve(
        (tokens, fastest(partial(write_back, tokens), torch.device("cpu"))) for tokens in {1, blocks * size}
    )
    store.release(extent)
    return curve
