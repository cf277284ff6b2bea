"""Which sequence holds which blocks of a host store, and the segments that copy them. Integers only."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from runtime.paged_kv.block_pool import BlockPool, blocks_for
from runtime.paged_kv.groups import Segment
from runtime.paged_kv.manager import BlockTable, CacheGroups, most_tokens


@dataclass(eq=False)
class Extent:
    """One sequence's blocks in a host store. They stay put for as long as it lives, and more can be added."""

    groups: list[list[int]] = field(default_factory=list)  # the block ids of each cache group
    covered: int = 0  # positions that there is room for
    valid: int = 0  # leading positions whose KV is here
    version: int = 0  # Each rollback raises it, and a write-back begun under an earlier version does not count.
    copies: int = 0  # This many copies to or from the extent are in flight.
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
    """The allocator of a host store. Blocks that no extent holds may stay in its `pool` as cached prefixes."""

    def __init__(self, num_blocks: int, groups: CacheGroups, lead: int = 0) -> None:
        """`lead` shifts the blocks' hashes for a head, as it does in `KVCacheManager`."""
        self.num_blocks = num_blocks
        self.groups = groups
        self.capacity = most_tokens(groups.host_blocks, num_blocks)  # the most positions of one sequence
        self.pool = BlockPool(num_blocks)
        self._lead = lead
        # A released extent waits here, with the hashes to cache it under, for as long as a copy of it is in flight.
        self._retiring: dict[Extent, Sequence[bytes]] = {}

    @property
    def num_free(self) -> int:
        return self.pool.num_free

    @property
    def retiring(self) -> int:
        """The blocks of the released extents that wait for a copy to end."""
        return len({block for extent in self._retiring for block in extent.blocks})

    def check_accounts(self) -> None:
        """Asserts that no sequence holds a block, as must be so when an engine is idle."""
        leaked = self.num_blocks - self.num_free - self.retiring
        assert not leaked, f"{leaked} blocks of the host store were never released"

    def cached_prefix(self, hashes: Sequence[bytes]) -> Sequence[bytes]:
        return self.groups.longest_hit(self.pool.cached, hashes[self._lead :])

    def will_publish(self, hashes: Sequence[bytes]) -> bool:
        """Whether a sequence with these hashes goes on from one whose last KV is still being copied here."""
        return any(own and hashes[len(own) - 1 : len(own)] == own[-1:] for own in self._retiring.values())

    def reserve(self, tokens: int, hit: Sequence[bytes] = ()) -> Extent | None:
        """Room for `tokens` positions, or None if there is none just now. It begins with a `cached_prefix`'s KV."""
        if not 0 < tokens <= self.capacity:
            raise ValueError(f"cannot reserve {tokens} tokens in a host store of {self.capacity}")
        if self.groups.host_blocks(tokens) > self.num_free:
            return None
        extent = Extent(valid=len(hit) * self.groups.block_size)
        for group in self.groups:
            blocks = self.pool.share_cached(group.hashes_at(hit, extent.valid))
            extent.groups.append(blocks)
            if not group.keeps_all:  # The sequence will overwrite a window or a state.
                self.pool.uncache(blocks)
        self.grow(extent, tokens)
        for group, ring in zip(self.groups, extent.groups, strict=True):
            if first := group.first_needed(extent.valid):  # A window's block of index i lies at i % len(ring).
                turn = -first % len(ring)
                ring[:] = ring[turn:] + ring[:turn]
        return extent

    def snapshot(self, position: int) -> Extent | None:
        """An extent for only the windows and the state at `position`, if there is room."""
        counts = [0 if group.keeps_all else group.host_blocks(position) for group in self.groups]
        if sum(counts) > self.num_free:
            return None
        return Extent([self.pool.allocate(count) for count in counts], covered=position)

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
            blocks += self.pool.allocate(group.host_blocks(tokens) - len(blocks))
        extent.covered = blocks_for(tokens, self.groups.block_size) * self.groups.block_size
        return True

    def segments(self, extent: Extent, table: BlockTable, start: int, end: int) -> list[Segment]:
        """The copy that brings the extent or the table from `start` positions to `end`, in every group."""
        assert end <= extent.covered and end <= table.covered
        segments: list[Segment] = []
        for (group, own), host_blocks in zip(table.groups, extent.groups, strict=True):
            if host_blocks:
                segments += group.segments(own, host_blocks, start, end)
        return segments

    def copied_tokens(self, start: int, end: int) -> int:
        """The size of the `segments` from `start` to `end`, in tokens of a block."""
        if len(self.groups) == 1:
            return end - start
        return sum(group.copied_tokens(start, end) for group in self.groups)

    def publish(self, extent: Extent, hashes: Sequence[bytes]) -> None:
        """Offers the extent's KV to later sequences. A window or a state is overwritten until its release."""
        hashes = hashes[self._lead :]
        for group, ring in zip(self.groups, extent.groups, strict=False):
            if ring and (group.keeps_all or extent.released):
                own = group.hashes_at(hashes, extent.valid)
                first = group.first_needed(extent.valid)
                self.pool.cache([ring[index % len(ring)] for index in range(first, first + len(own))], own)

    def release(self, extent: Extent, hashes: Sequence[bytes] = ()) -> None:
        """The extent's blocks are free as soon as its last copy retires, and are then cached under any `hashes`."""
        if not extent.released:
            extent.released = True
            self._retiring[extent] = hashes
            self._recycle(extent)

    def copy_retired(self, extent: Extent) -> None:
        extent.copies -= 1
        if extent.released:
            self._recycle(extent)

    def _recycle(self, extent: Extent) -> None:
        if not extent.copies:
            self.publish(extent, self._retiring.pop(extent))
            self.pool.release(extent.blocks)
