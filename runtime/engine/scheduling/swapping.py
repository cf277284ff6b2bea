"""A scheduler with a host store: it swaps preempted sequences out, where that is cheaper than computing them again."""

import itertools
from collections import abc
from dataclasses import KW_ONLY, dataclass

from runtime.engine.scheduling.scheduler import Scheduler
from runtime.executor.commands import CopyKV
from runtime.paged_kv.extents import Extent
from runtime.paged_kv.groups import tokens_in
from runtime.paged_kv.manager import BlockTable
from runtime.paged_kv.offloading import OffloadingCache
from runtime.sequences.sequence import Sequence


@dataclass
class SwappingScheduler(Scheduler):
    """Host space is taken when a sequence is swapped out, from cached prefixes if need be.

    What a full store cannot hold is computed again. A swap counts as done once it is issued, as a chunk does, since
    each stage runs its work in order.
    """

    cache: OffloadingCache
    _: KW_ONLY
    token_bytes: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.host = self.cache.host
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
        self.cache.copies.clear()
        while self._extents:
            self.host.release(self._extents.popitem()[1])

    @property
    def has_swaps(self) -> bool:
        return bool(self.cache.copies)

    def take_swaps(self) -> list[CopyKV]:
        swaps = [CopyKV(next(self._tickets), to_host, segments) for to_host, segments in self.cache.copies]
        self.cache.copies.clear()
        for swap in swaps:
            moved = tokens_in(swap.segments) * self.token_bytes
            if swap.to_host:
                self.stats.d2h_bytes += moved
            else:
                self.stats.h2d_bytes += moved
        return swaps

    def _swap(self, to_host: bool, extent: Extent, table: BlockTable, start: int, end: int) -> None:
        self.cache.copies.append((to_host, self.host.segments(extent, table, start, end)))

    def _has_place(self, sequence: Sequence, gaps: dict[Sequence, int], most_sampling: int | None) -> bool:
        """A step waits for all its restores. Once those outlast a forward, further sequences start in the next."""
        costs = self.cache.costs
        restored = sum([tokens_in(segments) for to_host, segments in self.cache.copies if not to_host])
        has_time = not (gaps and restored) or costs.copy(restored) < costs.forward(len(gaps))
        return has_time and super()._has_place(sequence, gaps, most_sampling)

    def _open_table(self, sequence: Sequence, cached: abc.Sequence[bytes]) -> BlockTable:
        if sequence.cached_tokens is None:
            from_host = len(cached) - len(self.cache.cached_on_device(cached))
            self.stats.host_cached_tokens += from_host * self.cache.block_size
        table = super()._open_table(sequence, cached)
        extent = self._extents.get(sequence)
        if extent and extent.valid > table.computed and self.cache.prepare_restore(table, extent.valid):
            self._swap(False, extent, table, table.computed, extent.valid)
            table.restored(extent.valid)
        return table

    def _preempt(self, sequence: Sequence) -> None:
        extent = self._extents.setdefault(sequence, Extent())
        table = sequence.tables[self.cache]
        # A prompt position whose logprob is still missing has to be computed again.
        length = min(table.computed, (sequence.unscored_from or sequence.committed) - 1)
        should_swap = table.can_resume_at(length) and self._swapping_pays(extent.valid, length)
        if should_swap and self.host.grow(extent, length):
            self._swap(True, extent, table, extent.valid, length)
            extent.valid = length
            if self.cache.prefix_caching:  # The blocks then need no second copy when the device evicts them.
                self.host.publish(extent, sequence.hashes(self.cache.block_size))
        super()._preempt(sequence)

    def _swapping_pays(self, saved: int, length: int) -> bool:
        """Whether copying the KV after `saved` out and back is quicker than computing it."""
        if length <= saved:
            return False
        costs = self.cache.costs
        return 2 * costs.copy(self.host.copied_tokens(saved, length)) < costs.recomputing(length - saved)
