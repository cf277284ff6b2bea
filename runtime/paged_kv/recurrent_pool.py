"""The block pool of a model with recurrent layers. Integers only.

A table also holds blocks for its two cells. A cached prefix is of use only up to where a state was saved. A saved state
is some blocks with names of their own, so it ages out of the prefix cache as KV does.
"""

import math
from collections.abc import Iterable, Sequence

from runtime.paged_kv.block_pool import BlockPool, BlockTable
from runtime.paged_kv.cells import CellLayout, StateBlocks

_LEAST_BRANCH = 32  # positions. A state that spares fewer is not worth ending a chunk for


class RecurrentTable(BlockTable):
    def __init__(self, pool: "RecurrentPool", kv: BlockTable, cells: BlockTable, resumed: BlockTable) -> None:
        super().__init__(kv.blocks, kv.computed, kv.published)
        self._pool, self._layout, self.cells = pool, pool.layout, cells
        self.oldest = kv.computed  # the first position that its cells still hold
        self.resumed, self.has_begun = resumed, False  # a saved state, which its first chunk copies to its cell
        self.planned: dict[int, bytes] = {}  # by position: the name to save a state under
        self.saving: tuple[BlockTable, bytes] | None = None  # by its last chunk
        self.hashes: Sequence[bytes] = ()  # as last published

    def state_at(self, position: int) -> list[int]:
        return list(self._layout.cell_of(position, self.cells.blocks)[: self._layout.state_blocks])

    def chunk_end(self, end: int) -> int:
        """Before the next state that is to be saved would be overwritten."""
        limits = (position + 2 * self._layout.positions - 1 for position in self.planned)
        return min([end, *(limit for limit in limits if limit > self.computed)])

    def _reach(self, end: int) -> None:
        self.oldest = max(self.oldest, self._layout.start_of(end) - self._layout.positions)

    def state_until(self, end: int) -> StateBlocks:
        self._reach(end)
        return StateBlocks(self.cells.blocks)

    def state_for(self, start: int, end: int, drafts: int = 0) -> StateBlocks:
        copied_before = []
        if self.resumed.blocks and not self.has_begun:
            copied_before = self.resumed.blocks + self.state_at(start)
        self.has_begun, self.oldest = True, self.oldest if start else 0
        self._reach(end)
        copied_after = self._save_one(end) if self.planned else []
        self._reach(end + drafts)
        return StateBlocks(self.cells.blocks, copied_before, copied_after)

    def _save_one(self, end: int) -> list[int]:
        """The copy for the first state that is due, if there are blocks to spare."""
        self.planned = {position: name for position, name in self.planned.items() if position >= self.oldest}
        if (position := min(self.planned, default=end + 1)) > end:
            return []
        name = self.planned.pop(position)
        if not (saved := self._pool.room_for_state(name)):
            return []
        self.saving = saved, name
        return self.state_at(position) + saved.blocks

    def can_resume_at(self, position: int) -> bool:
        return position >= self.oldest and (self.has_begun or not self.resumed.blocks)

    def restored(self, end: int) -> None:
        cell_start = self._layout.start_of(end)
        self.has_begun |= cell_start > self.computed  # the host's state is newer than the saved one
        self.computed, self.oldest = end, cell_start


class RecurrentPool(BlockPool):
    def __init__(self, num_blocks: int, block_size: int, prefix_caching: bool, layout: CellLayout) -> None:
        super().__init__(num_blocks, block_size, prefix_caching)
        self.layout, self.most_rollback = layout, layout.positions
        self._spacing = math.lcm(block_size, layout.positions)  # of the positions that have a name and a state
        self._state_tokens = layout.state_blocks * block_size
        self._cell_tokens = layout.blocks * block_size

    @property
    def capacity(self) -> int:
        return max(0, self.num_blocks - self.layout.request_blocks) * self.block_size

    def emptied(self) -> "RecurrentPool":
        return RecurrentPool(self.num_blocks, self.block_size, self.prefix_caching, self.layout)

    def _state_names(self, name: bytes) -> list[bytes]:
        return [name + index.to_bytes(4) for index in range(self.layout.state_blocks)]

    def _saved_state(self, name: bytes) -> list[int]:
        """Its blocks, or none if any has gone."""
        if name + bytes(4) not in self._block_by_hash:
            return []
        blocks = super().cached_prefix(self._state_names(name))
        return blocks if len(blocks) == self.layout.state_blocks else []

    def _state_after(self, cached: list[int]) -> list[int]:
        return self._saved_state(self._hash_by_block[cached[-1]]) if cached else []

    def cached_prefix(self, hashes: Sequence[bytes]) -> list[int]:
        blocks = super().cached_prefix(hashes)
        while blocks and not self._state_after(blocks):
            blocks.pop()
        return blocks

    def cost(self, cached: list[int], tokens: int) -> int:
        for_resuming = sum(not self._holders[block] for block in self._state_after(cached))
        return super().cost(cached, tokens) + for_resuming + 2 * self.layout.blocks

    def _with_new_blocks(self, tokens: int) -> BlockTable:
        self.reserve(table := BlockTable(), tokens)
        return table

    def open(self, cached: list[int], tokens: int) -> RecurrentTable:
        resumed = self._held(self._state_after(cached))
        kv = super().open(cached, tokens)
        return RecurrentTable(self, kv, self._with_new_blocks(2 * self._cell_tokens), resumed)

    def room_for_state(self, name: bytes) -> BlockTable | None:
        is_wanted = not self._saved_state(name) and self.num_free >= self.layout.state_blocks
        return self._with_new_blocks(self._state_tokens) if is_wanted else None

    def _plan_save(self, table: RecurrentTable, hashes: Sequence[bytes], position: int, after: int) -> None:
        """At the last place up to `position` that can have a state, if that is beyond `after`."""
        position = min(position, len(hashes) * self.block_size) // self._spacing * self._spacing
        if self.prefix_caching and position > max(after, table.computed):
            table.planned[position] = hashes[position // self.block_size - 1]

    def expect_branches(self, table: BlockTable, hashes: Sequence[bytes], positions: Iterable[int]) -> None:
        """Where its prefix was cached without a state, it has itself parted from another sequence."""
        assert isinstance(table, RecurrentTable)
        for position in positions:
            self._plan_save(table, hashes, position, after=0)
        self._plan_branch(table, hashes, len(super().cached_prefix(hashes)) * self.block_size, table.computed)

    def _plan_branch(self, table: RecurrentTable, hashes: Sequence[bytes], position: int, have: int) -> None:
        nearest = max([have, *(planned for planned in table.planned if planned <= position)])
        self._plan_save(table, hashes, position, after=nearest + _LEAST_BRANCH - 1)

    def will_publish(self, table: BlockTable, its_hashes: Sequence[bytes], hashes: Sequence[bytes], have: int) -> bool:
        """It is asked to save a state where the two part."""
        assert isinstance(table, RecurrentTable)
        if table.computed >= min(len(hashes), len(its_hashes)) * self.block_size:
            return False
        shared = have
        while shared < min(len(hashes), len(its_hashes)) and hashes[shared] == its_hashes[shared]:
            shared += 1
        have = have * self.block_size
        shared = shared * self.block_size
        self._plan_branch(table, hashes, shared, have)
        return any(max(have, table.computed) < position <= shared for position in table.planned)

    def _name_state(self, blocks: list[int], name: bytes) -> None:
        super().publish(BlockTable(blocks, self._state_tokens), self._state_names(name))

    def chunks_sent(self, tables: Iterable[BlockTable]) -> None:
        for table in tables:
            assert isinstance(table, RecurrentTable)
            if table.has_begun and table.resumed.blocks:
                super().release(table.resumed)
            if table.saving:
                (saved, name), table.saving = table.saving, None
                self._name_state(saved.blocks, name)
                super().release(saved)

    def publish(self, table: BlockTable, hashes: Sequence[bytes]) -> None:
        assert isinstance(table, RecurrentTable)
        table.hashes = hashes
        super().publish(table, hashes)

    def release(self, table: BlockTable) -> None:
        """Its last state stays in the prefix cache, for a conversation's next turn or its own return."""
        assert isinstance(table, RecurrentTable)
        position = min(table.computed, table.published * self.block_size) // self._spacing * self._spacing
        if position and table.hashes and table.can_resume_at(position):
            self._name_state(table.state_at(position), table.hashes[position // self.block_size - 1])
        self.chunks_sent([table])
        for each in (table, table.cells, table.resumed):
            super().release(each)


def pool_for(num_blocks: int, block_size: int, prefix_caching: bool, cells: CellLayout | None) -> BlockPool:
    if cells is None:
        return BlockPool(num_blocks, block_size, prefix_caching)
    return RecurrentPool(num_blocks, block_size, prefix_caching, cells)
