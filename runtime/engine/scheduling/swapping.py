"""Preemption by swapping to the host store, where that is cheaper than computing the KV again."""

import itertools
from dataclasses import dataclass

from runtime.costs import CostModel
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.executor.commands import CopyKV
from runtime.paged_kv.extents import Extent, Extents
from runtime.paged_kv.manager import BlockTable
from runtime.sequences.sequence import Sequence


@dataclass(kw_only=True)
class SwappingScheduler(Scheduler):
    """Host space is taken when a sequence is swapped out. What a full store cannot hold is computed again.

    A swap counts as done once it is issued, as a chunk does, since each stage runs its work in order.
    """

    host: Extents
    token_bytes: int
    costs: CostModel

    def __post_init__(self) -> None:
        super().__post_init__()
        self._tickets = itertools.count()
        self._extents: dict[Sequence, Extent] = {}

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        if extent := self._extents.pop(sequence, None):
            self.host.release(extent)
        if not (self.running or self.waiting):
            self.host.check_accounts()

    def preempt_all(self) -> None:
        """The host store is lost with the executor's ranks, so no swapped KV is kept either."""
        super().preempt_all()
        self._swaps.clear()
        while self._extents:
            self.host.release(self._extents.popitem()[1])

    def _swap(self, to_host: bool, extent: Extent, table: BlockTable, start: int, end: int) -> None:
        self._swaps.append(CopyKV(next(self._tickets), to_host, self.host.segments(extent, table, start, end)))
        moved = self.host.copied_tokens(start, end) * self.token_bytes
        if to_host:
            self.stats.d2h_bytes += moved
        else:
            self.stats.h2d_bytes += moved

    def _started(self, sequence: Sequence) -> None:
        extent = self._extents.get(sequence)
        table = sequence.tables[self.cache]
        if extent and extent.valid > table.computed and self.cache.prepare_restore(table, extent.valid):
            self._swap(False, extent, table, table.computed, extent.valid)
            table.restored(extent.valid)

    def _preempt(self, sequence: Sequence) -> None:
        extent = self._extents.setdefault(sequence, Extent())
        table = sequence.tables[self.cache]
        # A prompt position whose logprob is still missing has to be computed again.
        length = min(table.computed, (sequence.unscored_from or sequence.committed) - 1)
        if table.can_resume_at(length) and self._pays(extent.valid, length) and self.host.grow(extent, length):
            self._swap(True, extent, table, extent.valid, length)
            extent.valid = length
        super()._preempt(sequence)

    def _pays(self, saved: int, length: int) -> bool:
        """Whether copying the KV after `saved` out and back is quicker than adding its rows to a later forward."""
        if length <= saved:
            return False
        recomputing = self.costs.forward(1 + length - saved) - self.costs.forward(1)
        return 2 * self.costs.copy(self.host.copied_tokens(saved, length)) < recomputing
