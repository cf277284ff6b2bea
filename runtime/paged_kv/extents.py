"""Who holds which part of a host store, and the segments that copy it. Integers only."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

from runtime.paged_kv.block_pool import BlockTable, blocks_for
from runtime.paged_kv.cells import CellLayout
from runtime.paged_kv.recurrent_pool import RecurrentTable

Segment = tuple[int, int, int, int]  # cache block, host block, first token in the block, tokens


@dataclass(eq=False)
class Extent:
    """One request's host blocks. They stay put for as long as it lives, and more can be added."""

    blocks: list[int] = field(default_factory=list)
    valid: int = 0  # leading positions whose KV is here
    version: int = 0  # raised by each rollback; a write-back begun under an earlier one does not count
    copies: int = 0  # in flight
    released: bool = False
    cell: list[int] = field(default_factory=list)  # of a recurrent model: the one that position `valid` is in

    def roll_back(self, length: int) -> None:
        """KV from position `length` on is no longer the request's."""
        if length < 0:
            raise ValueError(f"cannot roll back to length {length}")
        self.valid = min(self.valid, length)
        self.version += 1


def segments_of(extent: Extent, blocks: Sequence[int], start: int, end: int, block_size: int) -> list[Segment]:
    """The segments for positions [start, end) of a request whose cache blocks are `blocks`."""
    host_room = len(extent.blocks) * block_size
    cache_room = len(blocks) * block_size
    if start < 0 or end > min(host_room, cache_room):
        room = f"its extent holds {host_room} and its blocks {cache_room}"
        raise ValueError(f"cannot copy positions {start} to {end} of a request: {room}")
    segments = []
    while start < end:
        index, first = start // block_size, start % block_size
        tokens = end - start if end - start < block_size - first else block_size - first
        segments.append((blocks[index], extent.blocks[index], first, tokens))
        start += tokens
    return segments


class Extents:
    def __init__(self, num_blocks: int, block_size: int, cells: CellLayout | None = None) -> None:
        self.num_blocks, self.block_size, self.cells = num_blocks, block_size, cells
        self._cell_blocks = cells.blocks if cells else 0
        self.capacity = (num_blocks - self._cell_blocks) * block_size  # the most positions of one request
        self.retiring = 0  # blocks that are released, and wait for a copy to end
        # The lowest blocks are taken first, so that few pages are ever touched.
        self._returned: list[int] = []  # a heap
        self._first_unused = 0

    @property
    def num_free(self) -> int:
        return len(self._returned) + self.num_blocks - self._first_unused

    def reserve(self, tokens: int) -> Extent | None:
        """Room for `tokens` positions, or None if there is none just now."""
        if not 0 < tokens <= self.capacity:
            raise ValueError(f"cannot reserve {tokens} tokens in a host store of {self.capacity}")
        extent = Extent()
        return extent if self.grow(extent, tokens) else None

    def missing(self, extent: Extent, tokens: int) -> int:
        """How many more blocks `extent` needs to hold `tokens` positions."""
        return max(0, blocks_for(tokens, self.block_size) - len(extent.blocks)) + self._cell_blocks - len(extent.cell)

    def grow(self, extent: Extent, tokens: int) -> bool:
        """Makes `extent` hold `tokens` positions, or changes nothing and returns False."""
        missing = self.missing(extent, tokens)
        if not missing or missing > self.num_free:
            return not missing
        reused = min(missing, len(self._returned))
        taken = [heapq.heappop(self._returned) for _ in range(reused)]
        taken += range(self._first_unused, self._first_unused + missing - reused)
        self._first_unused += missing - reused
        for_the_cell = self._cell_blocks - len(extent.cell)
        extent.cell += taken[:for_the_cell]
        extent.blocks += taken[for_the_cell:]
        return True

    def segments(self, extent: Extent, table: BlockTable, start: int, end: int) -> list[Segment]:
        """The segments that bring one end of a copy from `start` positions to `end`, with any recurrent state."""
        segments = segments_of(extent, table.blocks, start, end, self.block_size)
        if self.cells:
            assert isinstance(table, RecurrentTable)
            changed = self.cells.changed(start, end)
            pairs = zip(self.cells.cell_of(end, table.cells.blocks)[changed], extent.cell[changed], strict=True)
            segments += [(cache_block, host_block, 0, self.block_size) for cache_block, host_block in pairs]
        return segments

    def copied_tokens(self, start: int, end: int) -> int:
        """The size of those segments."""
        if not self.cells:
            return end - start
        changed = self.cells.changed(start, end)
        return end - start + (changed.stop - changed.start) * self.block_size

    def release(self, extent: Extent) -> None:
        """The space is reused as soon as the extent's last copy retires."""
        if not extent.released:
            extent.released = True
            self.retiring += len(extent.blocks) + len(extent.cell)
            self._recycle(extent)

    def copy_retired(self, extent: Extent) -> None:
        extent.copies -= 1
        if extent.released:
            self._recycle(extent)

    def _recycle(self, extent: Extent) -> None:
        if extent.released and not extent.copies:
            self.retiring -= len(extent.blocks) + len(extent.cell)
            for block in (*extent.blocks, *extent.cell):
                heapq.heappush(self._returned, block)
