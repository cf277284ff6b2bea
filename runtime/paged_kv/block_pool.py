"""The blocks of one cache: who holds each, and the prefix cache that finds a block by its hash. Integers only."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import islice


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
    """Counts references to blocks. A block with none is free, but stays in the prefix cache until it is reused."""

    def __init__(self, num_blocks: int) -> None:
        self.ref_counts = [0] * num_blocks
        # The free blocks are in eviction order: uncached ones, then cached ones, least recently used first.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self.cached: dict[bytes, int] = {}  # block ids, by hash
        self._hashes: dict[int, bytes] = {}  # by block id

    def allocate(self, count: int) -> list[int]:
        blocks = list(islice(self.free, count))
        assert len(blocks) == count
        for block in blocks:
            del self.free[block]
            if block in self._hashes:
                del self.cached[self._hashes.pop(block)]
            self.ref_counts[block] = 1
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        """Takes one more reference to each of these cached blocks."""
        for block in blocks:
            self.free.pop(block, None)
            self.ref_counts[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # The last block goes first, so a prefix is evicted from its end and uncached blocks are reused in runs.
        for block in reversed(blocks):
            self.ref_counts[block] -= 1
            if self.ref_counts[block] == 0:
                self.free[block] = None
                self.free.move_to_end(block, last=block in self._hashes)

    def cache(self, blocks: Iterable[int], hashes: Iterable[bytes]) -> None:
        """Puts blocks in the prefix cache. Where another block already has the hash, that one stays."""
        for block, block_hash in zip(blocks, hashes, strict=True):
            if block_hash not in self.cached:
                self.cached[block_hash] = block
                self._hashes[block] = block_hash

    def forget_prefixes(self) -> None:
        self.cached.clear()
        self._hashes.clear()
