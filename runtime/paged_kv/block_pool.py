"""Who holds each block of a cache, and the prefix cache over the blocks that nobody holds. Integers only."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runtime.paged_kv.cells import StateBlocks


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def chain_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a block by every token up to its end. A cryptographic hash, so equal names mean equal KV."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


def salt_hash(cache_salt: str) -> bytes:
    """What a salted sequence's chain of hashes begins with.

    It is not `chain_hash`'s function, so no salt can be chosen to equal the name of another sequence's block.
    """
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=32).digest()


@dataclass(slots=True)
class BlockTable:
    """One sequence's share of one cache. Work raises `computed`; rollback lowers it."""

    blocks: list[int] = field(default_factory=list)
    computed: int = 0  # positions whose KV is valid
    published: int = 0  # leading blocks already offered to the prefix cache
    tokens_uploaded: int = 0  # positions whose token ids the cache has too, for penalties

    # KV can go on from any position, and needs only its blocks. `RecurrentTable` has more to say.

    def chunk_end(self, end: int) -> int:
        """Where the next chunk should end, if it could go as far as `end`."""
        return end

    def state_for(self, start: int, end: int, drafts: int = 0) -> StateBlocks | None:
        """For a chunk that will surely run, and that many positions after it."""
        return None

    def state_until(self, end: int) -> StateBlocks | None:
        """For decoding whose positions are not known yet, but lie before `end`."""
        return None

    def can_resume_at(self, position: int) -> bool:
        return True

    def restored(self, end: int) -> None:
        """A copy from the host has brought it that far."""
        self.computed = end


class BlockPool:
    most_rollback = 2**31  # positions

    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool = True) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self._holders = [0] * num_blocks
        # Also the eviction order: blocks that hold nothing, then cached ones, least recently used first.
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def usage(self) -> float:
        """The share of blocks that sequences hold. One that only the prefix cache names is free."""
        return 1 - self.num_free / self.num_blocks

    @property
    def capacity(self) -> int:
        """The most positions that one sequence can have."""
        return self.num_blocks * self.block_size

    def emptied(self) -> "BlockPool":
        return BlockPool(self.num_blocks, self.block_size, self.prefix_caching)

    def missing(self, table: BlockTable, tokens: int) -> int:
        """How many more blocks `table` needs to hold `tokens` positions."""
        return max(0, blocks_for(tokens, self.block_size) - len(table.blocks))

    def reserve(self, table: BlockTable, tokens: int) -> bool:
        """Grows `table` to hold `tokens` positions, or changes nothing and returns False."""
        missing = self.missing(table, tokens)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            block, _ = self._free.popitem(last=False)
            if block in self._hash_by_block:
                del self._block_by_hash[self._hash_by_block.pop(block)]
            self._holders[block] = 1
            table.blocks.append(block)
        return True

    def cached_prefix(self, hashes: Sequence[bytes]) -> list[int]:
        blocks = []
        for name in hashes:
            if name not in self._block_by_hash:
                break
            blocks.append(self._block_by_hash[name])
        return blocks

    def cost(self, cached: list[int], tokens: int) -> int:
        """The free blocks that `open` would take."""
        return blocks_for(tokens, self.block_size) - sum(self._holders[block] > 0 for block in cached)

    def open(self, cached: list[int], tokens: int) -> BlockTable:
        """A table for `tokens` positions that starts with a `cached_prefix`. Its `cost` must be free."""
        assert self.cost(cached, tokens) <= len(self._free)
        self.reserve(table := self._held(cached), tokens)
        return table

    def _held(self, cached: list[int]) -> BlockTable:
        for block in cached:
            self._free.pop(block, None)
            self._holders[block] += 1
        return BlockTable(list(cached), len(cached) * self.block_size, len(cached))

    def publish(self, table: BlockTable, hashes: Sequence[bytes]) -> None:
        """Offers the computed blocks to later sequences. `hashes` covers committed tokens only."""
        if not self.prefix_caching:
            return
        for index in range(table.published, min(len(hashes), table.computed // self.block_size)):
            if hashes[index] not in self._block_by_hash:
                self._block_by_hash[hashes[index]] = table.blocks[index]
                self._hash_by_block[table.blocks[index]] = hashes[index]
            table.published = index + 1

    def will_publish(self, table: BlockTable, its_hashes: Sequence[bytes], hashes: Sequence[bytes], have: int) -> bool:
        """Whether `table` is about to add to the `have` blocks that are cached of `hashes`."""
        is_unfinished = table.computed < (have + 1) * self.block_size
        return is_unfinished and its_hashes[have : have + 1] == hashes[have : have + 1]

    def expect_branches(self, table: BlockTable, hashes: Sequence[bytes], positions: Iterable[int]) -> None:
        """Says where later sequences are likely to part from this one. KV can be shared up to any block."""

    def chunks_sent(self, tables: Iterable[BlockTable]) -> None:
        """Says that whatever touches their blocks from now on will follow these tables' last chunks."""

    def forget_prefixes(self) -> None:
        """For when the blocks' KV is no longer what their names say."""
        self._block_by_hash.clear()
        self._hash_by_block.clear()

    def release(self, table: BlockTable) -> None:
        # Last block first: a prefix is evicted from its end, and empty blocks come back in ascending runs.
        for block in reversed(table.blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_by_block)
        table.blocks, table.computed, table.published, table.tokens_uploaded = [], 0, 0, 0
