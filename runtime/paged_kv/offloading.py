"""A device's cache whose evicted prefixes stay in the host store, under the same hashes. Integers only.

A copy counts as done once it is queued, as a chunk does. So the queued copies must run in order, and before any work
that is issued after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from runtime.costs import CostModel
from runtime.paged_kv.block_pool import BlockPool, blocks_for
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.groups import Segment
from runtime.paged_kv.manager import BlockTable, KVCacheManager

_SAVED_AHEAD = 1024  # A copy also saves this many tokens that are next to be evicted, so that few steps have a copy.


@dataclass(slots=True)
class _InEither:
    """The hashes that are cached on the device or on the host."""

    device: BlockPool
    host: BlockPool

    def __contains__(self, block_hash: object) -> bool:
        return block_hash in self.device.cached or block_hash in self.host.cached


class OffloadingCache(KVCacheManager):
    def __init__(self, num_blocks: int, host: Extents, costs: CostModel, prefix_caching: bool = True) -> None:
        super().__init__(num_blocks, host.groups, prefix_caching)
        self.host = host
        self.costs = costs
        # Each queued copy is (whether it goes to the host, its segments). A scheduler's swaps join the same queue.
        self.copies: list[tuple[bool, list[Segment]]] = []
        self._pool.before_evicting = self._save

    def _queue(self, to_host: bool, on_device: Sequence[int], on_host: Sequence[int]) -> None:
        pairs = zip(on_device, on_host, strict=True)
        segments = [(device_block, host_block, 0, self.block_size) for device_block, host_block in pairs]
        self.copies.append((to_host, segments))

    def _save(self, count: int) -> None:
        """Copies the next `count` blocks to be evicted, unless the host has them or running sequences fill it."""
        if not self.costs.restoring_pays(self.capacity, self.host.copied_tokens(0, self.capacity)):
            return  # Not even the longest prefix would be restored.
        device = self._pool
        host = self.host.pool
        if any(device.hashes[block] not in host.cached for block in islice(device.evictable, count)):
            count += blocks_for(_SAVED_AHEAD, self.block_size) * self.groups.kv_groups
        due = [device.hashes[block] for block in islice(device.evictable, count)]
        due.reverse()  # The most recently used go first, in case the host has room for only some.
        kept = host.share_cached(due)  # Making room for the missing blocks must not evict these.
        missing = [each for each in due if each not in host.cached][: host.num_free]
        if missing:
            blocks = host.allocate(len(missing))
            host.cache(blocks, missing)
            self._queue(True, [device.cached[each] for each in missing], blocks)
            kept = [host.cached[each] for each in due if each in host.cached]
        host.release(kept)

    def cached_prefix(self, hashes: Sequence[bytes]) -> Sequence[bytes]:
        """The hit goes on into the host's blocks where restoring those is quicker than computing them."""
        on_device = self.cached_on_device(hashes)
        longest = self.groups.longest_hit(_InEither(self._pool, self.host.pool), hashes)
        gained = (len(longest) - len(on_device)) * self.block_size
        is_worth_it = gained and self.costs.restoring_pays(gained, len(self._absent(longest)) * self.block_size)
        return longest if is_worth_it else on_device

    def cached_on_device(self, hashes: Sequence[bytes]) -> Sequence[bytes]:
        return super().cached_prefix(hashes)

    def _absent(self, hit: Sequence[bytes]) -> list[bytes]:
        return [each for each in self.groups.hashes_of(hit) if each not in self._pool.cached]

    def open(self, hit: Sequence[bytes], tokens: int) -> BlockTable:
        if absent := self._absent(hit):
            self._restore(hit, absent)
        return super().open(hit, tokens)

    def _restore(self, hit: Sequence[bytes], absent: Sequence[bytes]) -> None:
        """Brings a hit's `absent` blocks into the prefix cache. Making room for them must evict none of the hit."""
        present = self._pool.share_cached(self.groups.hashes_of(hit))
        sources = self.host.pool.share_cached(absent)
        blocks = self._pool.allocate(len(absent))
        self._pool.cache(blocks, absent)
        self._queue(False, blocks, sources)
        self.host.pool.release(sources)
        self._pool.release([*present, *blocks])

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self.host.pool.forget_prefixes()
