"""Who holds which part of a host store, and the plans that copy it. Integers only."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from runtime.paged_kv.block_pool import blocks_for

Segment = tuple[int, int, int, int]  # cache block, host block, first token in the block, tokens


@dataclass(eq=False)
class Extent:
    """One request's adjacent host blocks. They stay put for as long as it lives."""

    first_block: int
    blocks: int
    valid: int = 0  # leading positions whose KV is here
    version: int = 0  # raised by each rollback; a write-back begun under an earlier one does not count
    copies: int = 0  # in flight
    released: bool = False

    def roll_back(self, length: int) -> None:
        """KV from position `length` on is no longer the request's."""
        if length < 0:
            raise ValueError(f"cannot roll back to length {length}")
        self.valid = min(self.valid, length)
        self.version += 1


def plan_copy(extent: Extent, blocks: Sequence[int], start: int, end: int, block_size: int) -> list[Segment]:
    """The segments for positions [start, end) of a request whose cache blocks are `blocks`."""
    if start < 0 or end > min(extent.blocks, len(blocks)) * block_size:
        room = f"its extent holds {extent.blocks * block_size} and its blocks {len(blocks) * block_size}"
        raise ValueError(f"cannot copy positions {start} to {end} of a request: {room}")
    plan = []
    while start < end:
        index, first = divmod(start, block_size)
        tokens = min(block_size - first, end - start)
        plan.append((blocks[index], extent.first_block + index, first, tokens))
        start += tokens
    return plan


class Extents:
    def __init__(self, num_blocks: int, block_size: int) -> None:
        self.num_blocks, self.block_size = num_blocks, block_size
        self._gaps = [(0, num_blocks)]  # [start, end), in order, never adjacent

    @property
    def num_free(self) -> int:
        return sum(end - start for start, end in self._gaps)

    def reserve(self, tokens: int) -> Extent | None:
        """Room for a request's whole life (equation E.1), or None if there is none just now."""
        blocks = blocks_for(tokens, self.block_size)
        if not 0 < blocks <= self.num_blocks:
            raise ValueError(f"cannot reserve {tokens} tokens in a host store of {self.num_blocks * self.block_size}")
        for index, (start, end) in enumerate(self._gaps):  # lowest first, so that few pages are ever touched
            if end - start >= blocks:
                self._gaps[index : index + 1] = [(start + blocks, end)] * (end - start > blocks)
                return Extent(start, blocks)
        return None

    def release(self, extent: Extent) -> None:
        """The space is reused as soon as the extent's last copy retires."""
        if not extent.released:
            extent.released = True
            self._recycle(extent)

    def copy_retired(self, extent: Extent) -> None:
        extent.copies -= 1
        self._recycle(extent)

    def _recycle(self, extent: Extent) -> None:
        if extent.copies or not extent.released:
            return
        start, end = extent.first_block, extent.first_block + extent.blocks
        index = bisect(self._gaps, (start, end))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))
