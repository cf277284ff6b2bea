"""The cache group of recurrent layers, which keeps a state in place of KV. Integers only.

A state cannot be cut back. So positions are divided into cells, and a cell holds the state at its start and a log of
the inputs since. A sequence has blocks for two cells, which even and odd ones take in turn. The cell before the
current one is always whole, so a rollback by up to a cell's length only lowers a count.

A cached prefix is of use only up to where a state was saved. A saved state is some blocks with hashes of their own,
so it ages out of the prefix cache as KV does.
"""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.groups import UNLIMITED, CacheGroup, GroupBlocks, GroupTable, Segment

_LEAST_BRANCH = 32  # A saved state that spares fewer positions than this is not worth ending a chunk for.


class CellLayout(NamedTuple):
    positions: int
    state_blocks: int
    log_blocks: int  # Each position has an equal share of the log.

    @property
    def blocks(self) -> int:
        return self.state_blocks + self.log_blocks

    def start_of(self, position: int) -> int:
        return position - position % self.positions

    def cell_of(self, position: int, cells: Sequence[int]) -> Sequence[int]:
        """The blocks for `position`, among those of a sequence's two `cells`."""
        first = position // self.positions % 2 * self.blocks
        return cells[first : first + self.blocks]

    def changed(self, start: int, end: int) -> slice:
        """The blocks of `end`'s cell that a copy with only the positions before `start` lacks."""
        cell_start = self.start_of(end)
        log_end = math.ceil((end - cell_start) * self.log_blocks / self.positions)
        if cell_start > start:  # The copy has an earlier cell, so it lacks the state too.
            return slice(0, self.state_blocks + log_end)
        log_start = (start - cell_start) * self.log_blocks // self.positions
        return slice(self.state_blocks + log_start, self.state_blocks + log_end)

    def oldest_held(self, end: int) -> int:
        """The first position that the two cells can still hold, once a sequence has been computed up to `end`."""
        return self.start_of(end) - self.positions


@dataclass(slots=True, kw_only=True)
class StateTable(GroupTable):
    """A sequence's two cells, which are its `blocks`, and the saved states that it reads or writes."""

    pool: BlockPool
    oldest: int  # the first position that the cells still hold
    resumed: list[int]  # a saved state, which the first chunk copies to its cell
    has_begun: bool = False
    planned: dict[int, bytes] = field(default_factory=dict)  # by position: the hash to save a state under
    saving: tuple[list[int], bytes] | None = None  # the blocks that the last chunk saves a state to, and its hash

    @property
    def held(self) -> list[int]:
        return [*self.resumed, *self.blocks, *(self.saving[0] if self.saving else ())]


class RecurrentState(CacheGroup):
    """A group of recurrent layers, in which a sequence holds two cells however long it is."""

    holds_kv = False
    keeps_all = False

    def __init__(self, block_size: int, index: int, cells: CellLayout) -> None:
        super().__init__(block_size, index)
        self.cells = cells
        self.slots = 0
        self.most_rollback = cells.positions
        self._spacing = math.lcm(block_size, cells.positions)  # Only its multiples have both a hash and a state.

    def device_blocks(self, tokens: int) -> int:
        """A sequence holds its cells, and at first also the saved state that it resumes from."""
        return 2 * self.cells.blocks + self.cells.state_blocks

    def host_blocks(self, tokens: int) -> int:
        return self.cells.blocks

    def missing(self, table: GroupTable, tokens: int, start: int = 0) -> int:
        return 2 * self.cells.blocks - len(table.blocks)

    def covered(self, table: GroupTable) -> int:
        return UNLIMITED

    def release(self, pool: BlockPool, table: GroupTable, computed_hashes: Sequence[bytes]) -> None:
        """The last state stays in the prefix cache, for a conversation's next turn or the sequence's own return."""
        position = len(computed_hashes) * self.block_size // self._spacing * self._spacing
        if position and self.can_resume_at(table, position):
            state_hashes = self._state_hashes(computed_hashes[position // self.block_size - 1])
            pool.cache(self._state_at(table, position), state_hashes)
        self.chunk_sent(table)
        pool.release(table.held)

    def _state_at(self, table: GroupTable, position: int) -> list[int]:
        return list(self.cells.cell_of(position, table.blocks)[: self.cells.state_blocks])

    def chunk_end(self, table: GroupTable, start: int, end: int) -> int:
        """A chunk ends before it would overwrite the next state that is to be saved."""
        assert isinstance(table, StateTable)
        limits = (position + 2 * self.cells.positions - 1 for position in table.planned)
        return min([end, *(limit for limit in limits if limit > start)])

    def for_range(self, table: GroupTable, start: int, end: int) -> GroupBlocks:
        """The kernels find a sequence's cells just before the start of its table."""
        assert isinstance(table, StateTable)
        table.oldest = max(table.oldest, self.cells.oldest_held(end))
        return GroupBlocks(table.blocks, -len(table.blocks))

    def for_chunk(self, table: GroupTable, start: int, end: int, drafts: int = 0) -> GroupBlocks:
        assert isinstance(table, StateTable)
        is_resuming = table.resumed and not table.has_begun
        copied_before = table.resumed + self._state_at(table, start) if is_resuming else []
        table.has_begun = True
        if start == 0:
            table.oldest = 0
        copied_after = self._save_one(table, end) if table.planned else []
        blocks, first, *_ = self.for_range(table, start, end + drafts)
        return GroupBlocks(blocks, first, copied_before, copied_after)

    def _save_one(self, table: StateTable, end: int) -> list[int]:
        """The copy that saves the first state that is due by `end`, if there are blocks to spare."""
        oldest = max(table.oldest, self.cells.oldest_held(end))
        table.planned = {position: each for position, each in table.planned.items() if position >= oldest}
        if not table.planned or (position := min(table.planned)) > end:
            return []
        block_hash = table.planned.pop(position)
        if self._is_saved(table.pool.cached, block_hash) or table.pool.num_free < self.cells.state_blocks:
            return []
        blocks = table.pool.allocate(self.cells.state_blocks)
        table.saving = blocks, block_hash
        return self._state_at(table, position) + blocks

    def chunk_sent(self, table: GroupTable) -> None:
        assert isinstance(table, StateTable)
        if table.has_begun and table.resumed:
            table.pool.release(table.resumed)
            table.resumed = []
        if table.saving:
            blocks, block_hash = table.saving
            table.pool.cache(blocks, self._state_hashes(block_hash))
            table.pool.release(blocks)
            table.saving = None

    def fork_blocks(self, position: int, end: int) -> int:
        return 2 * self.cells.blocks

    def fork(self, table: GroupBlocks, position: int, own: list[int]) -> tuple[GroupBlocks, Sequence[int]]:
        """A fork takes copies of both cells, and rolls back in those."""
        return GroupBlocks(own, table.first), table.blocks

    def _state_hashes(self, block_hash: bytes) -> list[bytes]:
        return [block_hash + index.to_bytes(4) for index in range(self.cells.state_blocks)]

    def _is_saved(self, cached: Container[bytes], block_hash: bytes) -> bool:
        """Whether a state was saved after the block with that hash, and none of its blocks has been evicted."""
        return block_hash + bytes(4) in cached and all(each in cached for each in self._state_hashes(block_hash))

    def longest_hit(self, cached: Container[bytes], hashes: Sequence[bytes]) -> int:
        return next((hit for hit in range(len(hashes), 0, -1) if self._is_saved(cached, hashes[hit - 1])), 0)

    def hashes_at(self, hashes: Sequence[bytes], position: int) -> Sequence[bytes]:
        """The hashes of the state with which the position's cell starts, if a block ends there."""
        blocks, beyond = divmod(self.cells.start_of(position), self.block_size)
        return self._state_hashes(hashes[blocks - 1]) if 0 < blocks <= len(hashes) and not beyond else ()

    def new_table(self, pool: BlockPool, position: int = 0, cached: Sequence[int] = ()) -> StateTable:
        return StateTable(pool=pool, oldest=position, resumed=list(cached))

    def publish(self, pool: BlockPool, table: GroupTable, hashes: Sequence[bytes], start: int, end: int) -> None:
        """A state enters the prefix cache only where one was planned, or when its sequence leaves."""

    def _plan_save(self, table: GroupTable, hashes: Sequence[bytes], position: int, after: int) -> None:
        """Plans to save a state at the last place up to `position` that can have one, if that is beyond `after`."""
        assert isinstance(table, StateTable)
        position = min(position, len(hashes) * self.block_size) // self._spacing * self._spacing
        if position > after:
            table.planned[position] = hashes[position // self.block_size - 1]

    def _plan_branch(
        self, table: GroupTable, hashes: Sequence[bytes], position: int, saved_at: int, computed: int
    ) -> None:
        """Plans to save a state at `position`, unless the one at `saved_at`, or a planned one, is nearly as good."""
        assert isinstance(table, StateTable)
        nearest = max([saved_at, *(planned for planned in table.planned if planned <= position)])
        self._plan_save(table, hashes, position, after=max(computed, nearest + _LEAST_BRANCH - 1))

    def expect_branches(
        self, table: GroupTable, hashes: Sequence[bytes], positions: Iterable[int], computed: int, cached: int
    ) -> None:
        """Where KV is cached without a state, this sequence has itself parted from another, and more may."""
        for position in positions:
            self._plan_save(table, hashes, position, after=computed)
        self._plan_branch(table, hashes, cached, computed, computed)

    def will_publish(
        self, table: GroupTable, computed: int, own: Sequence[bytes], wanted: Sequence[bytes], hit: int
    ) -> bool:
        """The running sequence is asked to save a state where the two part."""
        assert isinstance(table, StateTable)
        comparable = min(len(own), len(wanted))
        if computed >= comparable * self.block_size:
            return False
        shared_blocks = next((index for index in range(hit, comparable) if own[index] != wanted[index]), comparable)
        saved_at = hit * self.block_size
        shared = max(hit, shared_blocks) * self.block_size
        self._plan_branch(table, wanted, shared, saved_at, computed)
        return any(max(saved_at, computed) < position <= shared for position in table.planned)

    def can_resume_at(self, table: GroupTable, position: int) -> bool:
        assert isinstance(table, StateTable)
        return position >= table.oldest and (table.has_begun or not table.resumed)

    def copied_tokens(self, start: int, end: int) -> int:
        changed = self.cells.changed(start, end)
        return (changed.stop - changed.start) * self.block_size

    def segments(self, table: GroupTable, host_blocks: Sequence[int], start: int, end: int) -> list[Segment]:
        """The host has one cell: the one that position `end` is in."""
        changed = self.cells.changed(start, end)
        pairs = zip(self.cells.cell_of(end, table.blocks)[changed], host_blocks[changed], strict=True)
        return [(device_block, host_block, 0, self.block_size) for device_block, host_block in pairs]

    def restored(self, table: GroupTable, start: int, end: int) -> None:
        assert isinstance(table, StateTable)
        table.oldest = self.cells.start_of(end)
        table.has_begun |= table.oldest > start  # The host's state is then newer than the saved one.
