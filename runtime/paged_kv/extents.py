"""Which sequence holds which blocks of a host store, and the segments that copy them. Integers only."""

import heapq
from dataclasses import dataclass, field

from runtime.paged_kv.block_pool import blocks_for
from runtime.paged_kv.groups import Segment
from runtime.paged_kv.manager import BlockTable, CacheGroups, most_tokens


@dataclass(eq=False)
class Extent:
    """One sequence's blocks in a host store. They stay put for as long as it lives, and more can be added."""

    groups: list[list[int]] = field(default_factory=list)  # the block ids of each cache group
    covered: int = 0  # positions that there is room for
    valid: int = 0  # leading positions whose KV is here
    version: int = 0  # Each rollback raises it, and a write-back begun under an earlier version does not count.
    copies: int = 0  # in flight
    released: bool = False

    @property
    def blocks(self) -> list[int]:
        return [block for blocks in self.groups for block in blocks]

    def roll_back(self, length: int) -> None:
        """Discards the KV from position `length` on."""
        if length < 0:
            raise ValueError(f"cannot roll back to length {length}")
        self.valid = min(self.valid, length)
        self.version += 1


class Extents:
    """The allocator of a host store. It takes the lowest blocks first, so that few pages are ever touched."""

    def __init__(self, num_blocks: int, groups: CacheGroups) -> None:
        self.num_blocks = num_blocks
        self.groups = groups
        self.capacity = most_tokens(groups.host_blocks, num_blocks)  # the most positions of one sequence
        self.retiring = 0  # blocks that are released, and wait for a copy to end
        self._returned: list[int] = []  # a heap
        self._first_unused = 0

    @property
    def num_free(self) -> int:
        return len(self._returned) + self.num_blocks - self._first_unused

    def check_accounts(self) -> None:
        """Asserts that no sequence holds a block, as must be so when an engine is idle."""
        leaked = self.num_blocks - self.num_free - self.retiring
        assert not leaked, f"{leaked} blocks of the host store were never released"

    def reserve(self, tokens: int) -> Extent | None:
        """Room for `tokens` positions, or None if there is none just now."""
        if not 0 < tokens <= self.capacity:
            raise ValueError(f"cannot reserve {tokens} tokens in a host store of {self.capacity}")
        extent = Extent()
        return extent if self.grow(extent, tokens) else None

    def missing(self, extent: Extent, tokens: int) -> int:
        """How many more blocks `extent` needs to hold `tokens` positions."""
        return max(0, self.groups.host_blocks(tokens) - sum(map(len, extent.groups)))

    def grow(self, extent: Extent, tokens: int) -> bool:
        """Makes `extent` hold `tokens` positions, or changes nothing and returns False."""
        if tokens <= extent.covered:
            return True
        if self.missing(extent, tokens) > self.num_free:
            return False
        extent.groups = extent.groups or [[] for _ in self.groups]
        for group, blocks in zip(self.groups, extent.groups, strict=True):
            blocks += self._allocate(group.host_blocks(tokens) - len(blocks))
        extent.covered = blocks_for(tokens, self.groups.block_size) * self.groups.block_size
        return True

    def _allocate(self, count: int) -> list[int]:
        reused = [heapq.heappop(self._returned) for _ in range(min(count, len(self._returned)))]
        unused = range(self._first_unused, self._first_unused + count - len(reused))
        self._first_unused = unused.stop
        return [*reused, *unused]

    def segments(self, extent: Extent, table: BlockTable, start: int, end: int) -> list[Segment]:
        """The copy that brings the extent or the table from `start` positions to `end`, in every group."""
        assert end <= extent.covered and end <= table.covered
        segments = []
        for (group, own), host_blocks in zip(table.groups, extent.groups, strict=True):
            segments += group.segments(own, host_blocks, start, end)
        return segments

    def copied_tokens(self, start: int, end: int) -> int:
        """The size of those segments, in tokens of a block."""
        if len(self.groups) == 1:
            return end - start
        return sum(group.copied_tokens(start, end) for group in self.groups)

    def release(self, extent: Extent) -> None:
        """The extent's blocks are reused as soon as its last copy retires."""
        if not extent.released:
            extent.released = True
            self.retiring += len(extent.blocks)
            self._recycle(extent)

    def copy_retired(self, extent: Extent) -> None:
        extent.copies -= 1
        if extent.released:
            self._recycle(extent)

    def _recycle(self, extent: Extent) -> None:
        if not extent.copies:
            self.retiring -= len(blocks := extent.blocks)
            for block in blocks:
                heapq.heappush(self._returned, block)
