"""Gives sequences their blocks in every group of one cache. Schedulers talk only to this. Integers only."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence

from runtime.paged_kv.block_pool import BlockPool, blocks_for
from runtime.paged_kv.groups import UNLIMITED, CacheGroup, GroupBlocks, GroupTable

_ELSEWHERE = -1  # This stands for a block of a hit that is not on the device yet.


class CacheGroups(list[CacheGroup]):
    """A model's groups. The first has a block for every position; the last is the one that keeps least."""

    def __init__(self, *groups: CacheGroup) -> None:
        super().__init__(groups)
        self.block_size = groups[-1].block_size  # the tokens in a block of KV, which one hash covers
        self.kv_groups = sum(group.holds_kv for group in groups)
        self.keep_all = all(group.keeps_all for group in groups)
        self.have_windows = any(group.holds_kv and not group.keeps_all for group in groups)

    def num_blocks(self, kv_tokens: int) -> int:
        """The size of a pool that could keep that many tokens of KV in every layer."""
        return kv_tokens // self.block_size * self.kv_groups

    def _as_kv_tokens(self, blocks: int) -> int:
        return blocks_for(blocks, self.kv_groups) * self.block_size

    def tokens_beside_kv(self, context: int) -> int:
        """What a sequence needs for the groups that hold no KV, as the tokens of KV that take as much memory."""
        return self._as_kv_tokens(sum(group.device_blocks(context) for group in self if not group.holds_kv))

    def host_tokens(self, kv_tokens: int) -> int:
        """The size of a host store with room for one sequence's state beside that KV."""
        if kv_tokens < self.block_size:  # A store with no room for a block of KV stays too small, to be refused.
            return kv_tokens
        beside_kv = sum(group.host_blocks(kv_tokens) for group in self if not group.holds_kv)
        return kv_tokens + self._as_kv_tokens(beside_kv)

    def device_blocks(self, tokens: int) -> int:
        return sum(group.device_blocks(tokens) for group in self)

    def host_blocks(self, tokens: int) -> int:
        return sum(group.host_blocks(tokens) for group in self)

    def fork_blocks(self, position: int, end: int) -> int:
        return sum([group.fork_blocks(position, end) for group in self])

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes]) -> Sequence[bytes]:
        """The longest start of `hashes` after which every group can go on from `cached` blocks."""
        while True:
            before = len(hashes)
            for group in self:
                hashes = hashes[: group.longest_hit(cached, hashes)]
            if len(hashes) == before or len(self) == 1:
                return hashes

    def hashes_of(self, hit: Sequence[bytes]) -> list[bytes]:
        """The hashes of all the blocks that a sequence needs in order to start after a hit."""
        return [each for group in self for each in group.hashes_at(hit, len(hit) * self.block_size)]


def most_tokens(blocks_needed: Callable[[int], int], num_blocks: int) -> int:
    """The length of the longest sequence that fits in `num_blocks`."""
    return max(0, bisect_right(range(UNLIMITED), num_blocks, key=blocks_needed) - 1)


class BlockTable:
    """One sequence's share of one cache. Work raises `computed`, and a rollback lowers it."""

    __slots__ = ("blocks", "computed", "covered", "groups", "hashes", "other_groups", "published", "tokens_uploaded")

    def __init__(self, groups: list[tuple[CacheGroup, GroupTable]], published: int, computed: int) -> None:
        self.groups = groups
        self.blocks = groups[0][1].blocks  # The first group has a block for every position.
        self.other_groups = groups[1:]
        self.computed = computed  # positions whose KV is valid
        self.covered = 0  # positions that have blocks in every group
        self.published = published  # leading blocks that are full of computed, committed tokens
        self.hashes: Sequence[bytes] = ()  # With prefix caching, the hashes cover at least the published blocks.
        self.tokens_uploaded = 0  # positions whose token ids the device has too, for penalties

    @property
    def held(self) -> list[int]:
        return [block for _, table in self.groups for block in table.held]

    def for_chunk(self, start: int, end: int, drafts: int = 0) -> list[GroupBlocks]:
        """The other groups' blocks for a chunk that will surely run, and for that many positions after it."""
        return [group.for_chunk(table, start, end, drafts) for group, table in self.other_groups]

    def for_range(self, start: int, end: int) -> list[GroupBlocks]:
        """The other groups' blocks for decoding at positions that are not known yet, but lie in [start, end)."""
        return [group.for_range(table, start, end) for group, table in self.other_groups]

    def can_resume_at(self, position: int) -> bool:
        """Whether a copy to the host would have all that the sequence needs to go on from `position`."""
        return all(group.can_resume_at(table, position) for group, table in self.other_groups)

    def restored(self, end: int) -> None:
        """Notes that a copy from the host has brought the table up to `end`."""
        for group, table in self.other_groups:
            group.restored(table, self.computed, end)
        self.computed = end

    def rewind(self) -> None:
        """Keeps the blocks, but forgets what is in them. None of them may be in the prefix cache."""
        self.computed = self.published = 0
        for _, table in self.other_groups:
            table.first = 0
        self.count_covered()

    def count_covered(self) -> None:
        self.covered = min([group.covered(table) for group, table in self.groups])


class KVCacheManager:
    """Allocates one cache's blocks to sequences, and keeps its prefix cache.

    A prefix-cache hit is given as the hashes of its blocks, and holds until the next allocation.
    """

    def __init__(self, num_blocks: int, groups: CacheGroups, prefix_caching: bool = True, lead: int = 0) -> None:
        """A head skips its `lead`, so each of its blocks reaches into the sequence's next, and takes that hash."""
        self._lead = lead
        self.num_blocks = num_blocks
        self.groups = groups
        self.block_size = groups.block_size
        self.prefix_caching = prefix_caching
        self.capacity = most_tokens(groups.device_blocks, num_blocks)  # the most positions of one sequence
        self.most_rollback = min(group.most_rollback for group in groups)
        self._pool = BlockPool(num_blocks)

    @property
    def num_free(self) -> int:
        return self._pool.num_free

    @property
    def usage(self) -> float:
        """The share of the blocks that sequences hold. A block that is only in the prefix cache is free."""
        return 1 - self.num_free / self.num_blocks

    def emptied(self) -> "KVCacheManager":
        return KVCacheManager(self.num_blocks, self.groups, self.prefix_caching, self._lead)

    def check_accounts(self, tables: Iterable[BlockTable] = (), borrowed: Iterable[int] = ()) -> None:
        """Asserts that every block is free, `borrowed`, or held by just those of `tables` that list it."""
        listed = Counter(block for table in tables for block in table.held) + Counter(borrowed)
        leaked = self.num_blocks - self.num_free - len(listed)
        assert not leaked, f"{leaked} KV blocks are neither free nor in a block table"
        assert all(self._pool.ref_counts[block] == count for block, count in listed.items()), "a count is wrong"

    # Allocation.

    def _missing_by_group(self, table: BlockTable, tokens: int, chunk: int) -> list[int]:
        chunk_end = table.computed + chunk
        return [group.missing(own, group.reserved_ahead(own, tokens, chunk_end)) for group, own in table.groups]

    def missing(self, table: BlockTable, tokens: int, chunk: int = UNLIMITED) -> int:
        """How many blocks `reserve` would take."""
        return 0 if tokens <= table.covered else sum(self._missing_by_group(table, tokens, chunk))

    def reserve(self, table: BlockTable, tokens: int, chunk: int = UNLIMITED) -> bool:
        """Grows the table to hold `tokens` positions, or changes nothing and returns False.

        With a `chunk`, a window gets blocks for only that many more positions at least: it frees others as it moves.
        """
        return tokens <= table.covered or self._grow(table, self._missing_by_group(table, tokens, chunk))

    def _grow(self, table: BlockTable, counts: list[int]) -> bool:
        if sum(counts) > self._pool.num_free:
            return False
        for (_, own), count in zip(table.groups, counts, strict=True):
            own.blocks += self._pool.allocate(count)
        table.count_covered()
        return True

    def reserve_most(self, table: BlockTable, tokens: int) -> int:
        """Grows the table towards `tokens` positions as far as the free blocks go, and returns how many it holds."""
        if not self.reserve(table, tokens):
            further = range(table.covered, tokens)
            fitting = bisect_right(further, self.num_free, key=lambda each: self.missing(table, each))
            self.reserve(table, further[fitting - 1])
        return min(tokens, table.covered)

    def borrow(self, count: int) -> list[int]:
        """Takes blocks that belong to no sequence, until `give_back` frees them."""
        return self._pool.allocate(count)

    def give_back(self, blocks: Sequence[int]) -> None:
        self._pool.release(blocks)

    def chunk_end(self, table: BlockTable, end: int) -> int:
        """Where the table's next chunk ends, at most at `end`. The chunk then has its blocks."""
        for group, own in table.other_groups:
            end = group.chunk_end(own, table.computed, end)
        return end if end <= table.covered else self.reserve_most(table, end)

    def chunks_sent(self, tables: Iterable[BlockTable]) -> None:
        """Notes that whatever touches the cache from now on runs after these tables' last chunks."""
        if not self.groups.keep_all:
            for table in tables:
                for group, own in table.other_groups:
                    group.chunk_sent(own)

    def free_behind_windows(self, tables: Iterable[BlockTable]) -> None:
        """Frees the blocks that no later query can see, whatever is rolled back. No copy may be reading them."""
        if self.groups.have_windows:
            for table in tables:
                self._free_before(table, table.published * self.block_size)

    def _free_before(self, table: BlockTable, position: int) -> None:
        for group, own in table.other_groups:
            if (count := group.first_needed(position) - own.first) > 0:
                self._pool.release(own.blocks[:count])
                del own.blocks[:count]
                own.first += count

    def prepare_restore(self, table: BlockTable, end: int) -> bool:
        """Moves the table's windows on to `end`, up to which the host will fill it. False if blocks are lacking."""
        if not self.groups.have_windows:
            return True
        counts = [group.missing(own, end + 1, start=end) for group, own in table.groups]
        passed = (own.blocks[: max(0, group.first_needed(end) - own.first)] for group, own in table.groups)
        freed = sum(self._pool.ref_counts[block] == 1 for blocks in passed for block in blocks)
        if sum(counts) > self.num_free + freed:
            return False
        self._free_before(table, end)
        return self._grow(table, counts)

    def release(self, table: BlockTable) -> None:
        computed_hashes = table.hashes[: min(table.published, table.computed // self.block_size)]
        for group, own in table.groups:
            group.release(self._pool, own, computed_hashes)

    # The prefix cache.

    def cached_prefix(self, hashes: Sequence[bytes]) -> Sequence[bytes]:
        return self.groups.longest_hit(self._pool.cached, hashes[self._lead :])

    def _new_table(self, hit: Sequence[bytes], blocks_of: Callable[[Sequence[bytes]], list[int]]) -> BlockTable:
        position = len(hit) * self.block_size
        groups = [
            (group, group.new_table(self._pool, position, blocks_of(group.hashes_at(hit, position))))
            for group in self.groups
        ]
        return BlockTable(groups, len(hit), position)

    def cost(self, hit: Sequence[bytes], tokens: int, chunk: int = 1) -> int:
        """How many free blocks `open` would take, if its windows were also to hold a `chunk`."""
        pool = self._pool
        table = self._new_table(hit, lambda hashes: [pool.cached.get(each, _ELSEWHERE) for each in hashes])
        unheld = sum(block == _ELSEWHERE or not pool.ref_counts[block] for block in table.held)
        return unheld + self.missing(table, tokens, chunk)

    def open(self, hit: Sequence[bytes], tokens: int) -> BlockTable:
        """A table for a sequence of `tokens` that starts after a `cached_prefix`. Its `cost` must be free."""
        table = self._new_table(hit, self._pool.share_cached)
        has_room = self.reserve(table, tokens, chunk=1)
        assert has_room
        return table

    def publish(self, table: BlockTable, hashes: Sequence[bytes]) -> None:
        """Offers the table's computed blocks to later sequences. `hashes` covers committed tokens only."""
        hashes = hashes[self._lead :] if self._lead else hashes
        end = min(len(hashes), table.computed // self.block_size)
        if self.prefix_caching:
            table.hashes = hashes
        if end <= table.published:
            return
        if self.prefix_caching:
            for group, own in table.groups:
                group.publish(self._pool, own, hashes, table.published, end)
        table.published = end

    def will_publish(self, table: BlockTable, own: Sequence[bytes], wanted: Sequence[bytes], hit: int) -> bool:
        """Whether the table's sequence, with hashes `own`, is about to lengthen the `hit` of one with `wanted`."""
        group, its_table = table.groups[-1]
        return group.will_publish(its_table, table.computed, own, wanted, hit)

    def expect_branches(self, table: BlockTable, hashes: Sequence[bytes], positions: Sequence[int]) -> None:
        """Notes where later sequences are likely to part from the table's."""
        if self.prefix_caching and table.other_groups:
            cached = self.groups[0].longest_hit(self._pool.cached, hashes) * self.block_size
            for group, own in table.other_groups:
                group.expect_branches(own, hashes, positions, table.computed, cached)

    def forget_prefixes(self) -> None:
        """Empties the prefix cache, once the blocks' KV is no longer what their hashes say."""
        self._pool.forget_prefixes()
