"""The blocks of one cache: who holds each, and the prefix cache that finds a block by its hash. Integers only."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def slots_of(blocks: Sequence[int], block_size: int, start: int, end: int) -> list[int]:
    """The slots of positions [start, end) in a block table."""
    return [blocks[position // block_size] * block_size + position % block_size for position in range(start, end)]


def chain_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Hashes a block with every token before it. The hash is cryptographic, so equal hashes mean equal KV."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


def salt_hash(cache_salt: str) -> bytes:
    """What a salted sequence's chain of hashes begins with.

    The function differs from `chain_hash`'s, so no salt can be chosen to equal the hash of another sequence's block.
    """
    return hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=32).digest()


class BlockPool:
    """Counts references to blocks. A block with none is free, but stays in the prefix cache until it is reused.

    Uncached blocks are taken first, and the lowest of those, so they come in runs and few pages are ever touched.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = self.num_free = num_blocks
        self.ref_counts: list[int] = []  # Only the blocks that have ever been used have a count.
        self.cached: dict[bytes, int] = {}  # block ids, by hash
        self.hashes: dict[int, bytes] = {}  # by block id
        self.evictable: OrderedDict[int, None] = OrderedDict()  # the free cached blocks, least recently used first
        self.before_evicting: Callable[[int], None] | None = None  # This hook is told how many blocks are to go.
        self._uncached: list[int] = []  # a heap of the other free blocks that have been used

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free
        blocks = [heapq.heappop(self._uncached) for _ in range(min(count, len(self._uncached)))]
        first_unused = len(self.ref_counts)
        unused = range(first_unused, min(self.num_blocks, first_unused + count - len(blocks)))
        self.ref_counts += [0] * len(unused)
        blocks += unused
        if len(blocks) < count:
            blocks += self._evict(count - len(blocks))
        for block in blocks:
            self.ref_counts[block] = 1
        self.num_free -= count
        return blocks

    def _evict(self, count: int) -> list[int]:
        if self.before_evicting:
            self.before_evicting(count)
        blocks = [self.evictable.popitem(last=False)[0] for _ in range(count)]
        self.uncache(blocks)
        return blocks

    def share_cached(self, hashes: Iterable[bytes]) -> list[int]:
        """Takes one more reference to the block of each hash that is cached."""
        blocks = [self.cached[each] for each in hashes if each in self.cached]
        for block in blocks:
            if not self.ref_counts[block]:
                del self.evictable[block]
                self.num_free -= 1
            self.ref_counts[block] += 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # The last block goes first, so a prefix is evicted from its end.
            self.ref_counts[block] -= 1
            if self.ref_counts[block]:
                continue
            self.num_free += 1
            if block in self.hashes:
                self.evictable[block] = None
            else:
                heapq.heappush(self._uncached, block)

    def cache(self, blocks: Iterable[int], hashes: Iterable[bytes]) -> None:
        """Puts held blocks in the prefix cache. Where another block already has the hash, that one stays."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block_hash not in self.cached:
                self.cached[block_hash] = block
                self.hashes[block] = block_hash

    def uncache(self, blocks: Iterable[int]) -> None:
        """Takes blocks out of the prefix cache, before they are overwritten. None of them may be evictable."""
        for block in blocks:
            del self.cached[self.hashes.pop(block)]

    def forget_prefixes(self) -> None:
        self._uncached = sorted([*self._uncached, *self.evictable])
        self.evictable.clear()
        self.cached.clear()
        self.hashes.clear()
