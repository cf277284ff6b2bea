"""Cache groups: layers that share a block table and a rule for what must be kept. Integers only.

All groups of a cache take their blocks from one pool, so memory goes to whichever group needs it. `CacheGroup` keeps
every position, `SlidingWindow` keeps the last ones, and `recurrent.py` keeps a state. A group holds no sequence's
data itself: its methods work on a `GroupTable`.
"""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.paged_kv.block_pool import BlockPool, blocks_for

# A segment is one block's part of a copy: (device block, host block, first token in the block, tokens).
Segment = tuple[int, int, int, int]
UNLIMITED = 2**31  # No sequence has this many positions.

_KEY_TILE = 128  # Attention reads keys in aligned tiles of at most this many, and masks those before a window.
_LOOKAHEAD_POSITIONS = 16  # A pipeline computes up to one position a stage before any of them is committed.
_REREAD_POSITIONS = 2  # A drafter may compute a sequence's last two committed tokens again.


def tokens_in(segments: Iterable[Segment]) -> int:
    return sum([tokens for _, _, _, tokens in segments])


@dataclass(slots=True)
class GroupTable:
    """One sequence's blocks in one group."""

    blocks: list[int] = field(default_factory=list)
    first: int = 0  # `blocks[0]` has this index in the sequence, and earlier blocks have been freed.

    @property
    def held(self) -> list[int]:
        return self.blocks


class GroupBlocks(NamedTuple):
    """What a forward needs of a `GroupTable`."""

    blocks: Sequence[int]
    first: int = 0  # `blocks[0]` has this index in the sequence.
    # Blocks are copied before and after the forward. Each list has the sources, and then as many destinations.
    copied_before: Sequence[int] = ()
    copied_after: Sequence[int] = ()


def without_copies(groups: Sequence[GroupBlocks]) -> list[GroupBlocks]:
    """The same blocks for a further forward, after the one that has made the copies."""
    return [GroupBlocks(group.blocks, group.first) for group in groups]


class CacheGroup:
    """The group of layers with full attention, which keeps every position. Other groups override its rules."""

    holds_kv = True
    keeps_all = True  # A group that keeps less overwrites a sequence's copy on the host as the sequence grows.
    most_rollback = UNLIMITED
    copies_whole_blocks = False  # A copy to or from the host usually takes only the tokens that the other side lacks.

    def __init__(self, block_size: int, index: int = 0) -> None:
        self.block_size = block_size
        self.slots = block_size  # the positions that a forward can address in a block
        self._hash_suffix = bytes([index]) if index else b""

    # Sizes.

    def device_blocks(self, tokens: int) -> int:
        """The fewest blocks with which a sequence can reach that many tokens."""
        return blocks_for(tokens, self.block_size)

    def host_blocks(self, tokens: int) -> int:
        """The blocks that a host store needs for a sequence of that many tokens."""
        return self.device_blocks(tokens)

    def table_width(self, context: int, query_len: int) -> int:
        """The most blocks that `for_chunk` lists."""
        return self.device_blocks(context)

    # Allocation.

    def first_needed(self, position: int) -> int:
        """The index of the first block that a sequence needs in order to go on from `position`."""
        return 0

    def missing(self, table: GroupTable, tokens: int, start: int = 0) -> int:
        """How many more blocks the table needs to compute from position `start` up to `tokens`."""
        return max(0, blocks_for(tokens, self.block_size) - table.first - len(table.blocks))

    def covered(self, table: GroupTable) -> int:
        """The number of positions up to which the table has blocks."""
        return (table.first + len(table.blocks)) * self.block_size

    def reserved_ahead(self, table: GroupTable, tokens: int, chunk_end: int) -> int:
        """How far to reserve for a sequence of `tokens` that is computed in chunks, the next up to `chunk_end`."""
        return tokens

    def release(self, pool: BlockPool, table: GroupTable, computed_hashes: Sequence[bytes]) -> None:
        pool.release(table.held)

    # Forwards.

    def chunk_end(self, table: GroupTable, start: int, end: int) -> int:
        """Where a chunk from `start` has to end, if it could otherwise go on to `end`."""
        return end

    def for_chunk(self, table: GroupTable, start: int, end: int, drafts: int = 0) -> GroupBlocks:
        """The blocks for a chunk that will surely run, and for that many positions after it."""
        return self.for_range(table, start, end + drafts)

    def for_range(self, table: GroupTable, start: int, end: int) -> GroupBlocks:
        """The blocks for decoding at positions that are not known yet, but lie in [start, end)."""
        return GroupBlocks(table.blocks)

    def chunk_sent(self, table: GroupTable) -> None:
        """Notes that whatever touches the cache from now on runs after the table's last chunk."""

    # Forks, which go on from one of a sequence's positions in blocks of their own, as drafting ahead needs.

    def fork_blocks(self, position: int, end: int) -> int:
        """The blocks that a fork needs for positions [position, end)."""
        return blocks_for(end, self.block_size) - position // self.block_size

    def fork(self, table: GroupBlocks, position: int, own: list[int]) -> tuple[GroupBlocks, Sequence[int]]:
        """A fork's table, and the sequence's blocks of which its first `own` blocks must begin as copies."""
        shared = position // self.block_size - table.first
        copied = table.blocks[shared : shared + 1] if position % self.block_size else ()
        return GroupBlocks([*table.blocks[:shared], *own], table.first), copied

    # The prefix cache.

    def _own_hashes(self, hashes: Sequence[bytes]) -> Sequence[bytes]:
        return [each + self._hash_suffix for each in hashes] if self._hash_suffix else hashes

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes]) -> int:
        """After how many of the blocks with these hashes a sequence could start, on what this group has cached."""
        uncached = (index for index, each in enumerate(self._own_hashes(hashes)) if each not in cached)
        return next(uncached, len(hashes))

    def hashes_at(self, hashes: Sequence[bytes], position: int) -> Sequence[bytes]:
        """The hashes of the full blocks that the group keeps of a sequence at `position`, from `first_needed` on."""
        return self._own_hashes(hashes[self.first_needed(position) : position // self.block_size])

    def new_table(self, pool: BlockPool, position: int = 0, cached: Sequence[int] = ()) -> GroupTable:
        """A table that starts at `position`, on the `cached` blocks that `hashes_at` names."""
        return GroupTable(list(cached), self.first_needed(position))

    def publish(self, pool: BlockPool, table: GroupTable, hashes: Sequence[bytes], start: int, end: int) -> None:
        """Puts the sequence's blocks with indices [start, end) in the prefix cache."""
        start = max(start, table.first)
        if start < end:
            pool.cache(table.blocks[start - table.first : end - table.first], self._own_hashes(hashes[start:end]))

    def expect_branches(
        self, table: GroupTable, hashes: Sequence[bytes], positions: Iterable[int], computed: int, cached: int
    ) -> None:
        """Notes where later sequences are likely to part from this one, which has full-attention KV `cached`."""

    def will_publish(
        self, table: GroupTable, computed: int, own: Sequence[bytes], wanted: Sequence[bytes], hit: int
    ) -> bool:
        """Whether a sequence with hashes `own` is about to lengthen the `hit` of one with hashes `wanted`."""
        is_unfinished = computed < (hit + 1) * self.block_size
        return is_unfinished and own[hit : hit + 1] == wanted[hit : hit + 1]

    # Copies to and from the host.

    def can_resume_at(self, table: GroupTable, position: int) -> bool:
        """Whether the table still has all that a sequence needs in order to go on from `position`."""
        return self.first_needed(position) >= table.first

    def copied_tokens(self, start: int, end: int) -> int:
        """The size of `segments`, in tokens of a block."""
        return len(self._copied(start, end))

    def _copied(self, start: int, end: int) -> range:
        if not self.copies_whole_blocks or start >= end:
            return range(start, end)
        return range(start - start % self.block_size, blocks_for(end, self.block_size) * self.block_size)

    def segments(self, table: GroupTable, host_blocks: Sequence[int], start: int, end: int) -> list[Segment]:
        """The copy that brings one side from `start` positions to `end`. The host's blocks are used as a ring."""
        segments = []
        size = self.block_size
        ring = len(host_blocks)
        copied = self._copied(start, end)
        start, end = copied.start, copied.stop
        while start < end:
            index, offset = start // size, start % size
            tokens = end - start if end - start < size - offset else size - offset
            segments += [(table.blocks[index - table.first], host_blocks[index % ring], offset, tokens)]
            start += tokens
        return segments

    def restored(self, table: GroupTable, start: int, end: int) -> None:
        """Notes that a copy from the host has brought the table from `start` positions to `end`."""


class SlidingWindow(CacheGroup):
    """A group of layers in which a query sees only the last `window` keys, so that older blocks can be freed."""

    keeps_all = False

    def __init__(self, block_size: int, index: int, window: int) -> None:
        super().__init__(block_size, index)
        self._blocks_behind = blocks_for(window - 1 + _REREAD_POSITIONS, block_size)
        self._working_set = self._blocks_behind + 1 + blocks_for(_LOOKAHEAD_POSITIONS, block_size)
        self._padding = blocks_for(_KEY_TILE, block_size)

    def device_blocks(self, tokens: int) -> int:
        return min(blocks_for(tokens, self.block_size), self._working_set)

    def host_blocks(self, tokens: int) -> int:
        return min(blocks_for(tokens, self.block_size), self._blocks_behind + 1)

    def table_width(self, context: int, query_len: int) -> int:
        longest = self._padding + self._working_set + blocks_for(query_len, self.block_size) + 1
        return min(blocks_for(context, self.block_size), longest)

    def first_needed(self, position: int) -> int:
        return max(0, position // self.block_size - self._blocks_behind)

    def missing(self, table: GroupTable, tokens: int, start: int = 0) -> int:
        first_missing = max(table.first + len(table.blocks), self.first_needed(start))
        return max(0, blocks_for(tokens, self.block_size) - first_missing)

    def reserved_ahead(self, table: GroupTable, tokens: int, chunk_end: int) -> int:
        return min(tokens, max(chunk_end, (table.first + self._working_set) * self.block_size))

    def for_range(self, table: GroupTable, start: int, end: int) -> GroupBlocks:
        """A tile of keys may begin before the window. A live block stands in there, so masked values are finite."""
        first = max(table.first, self.first_needed(start))
        live = table.blocks[first - table.first : blocks_for(end, self.block_size) - table.first]
        padding = min(first, self._padding)
        return GroupBlocks(live[:1] * padding + live, first - padding)

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes]) -> int:
        hit = len(hashes)
        for index in reversed(range(hit)):
            if index < hit - self._blocks_behind:
                break
            if hashes[index] + self._hash_suffix not in cached:
                hit = index
        return hit

    def _copied(self, start: int, end: int) -> range:
        return super()._copied(max(start, self.first_needed(end) * self.block_size), end)


class PrivateGroup(CacheGroup):
    """A group that is neither shared through the prefix cache nor copied to the host.

    Penalties read a sequence's token ids through its first group's table. A model whose layers all have windows has
    no table that covers every position, so it gets this group, whose blocks hold thousands of ids and no KV.
    """

    holds_kv = False

    def host_blocks(self, tokens: int) -> int:
        return 0

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes]) -> int:
        return len(hashes)

    def hashes_at(self, hashes: Sequence[bytes], position: int) -> Sequence[bytes]:
        return ()

    def publish(self, pool: BlockPool, table: GroupTable, hashes: Sequence[bytes], start: int, end: int) -> None:
        pass

    def copied_tokens(self, start: int, end: int) -> int:
        return 0

    def segments(self, table: GroupTable, host_blocks: Sequence[int], start: int, end: int) -> list[Segment]:
        return []
