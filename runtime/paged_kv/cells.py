"""How a recurrent model's state lies in a cache's blocks. Integers only.

A state cannot be cut back. So positions are divided into cells, and a cell holds the state at its start and a log of
the inputs since. A request has blocks for two, which even and odd cells take in turn. Whatever has been computed, the
cell before is still whole, so rollback by up to a cell's length only lowers a count.
"""

from collections.abc import Sequence
from typing import NamedTuple


class CellLayout(NamedTuple):
    positions: int
    state_blocks: int
    log_blocks: int  # of which each position has an equal share

    @property
    def blocks(self) -> int:
        return self.state_blocks + self.log_blocks

    @property
    def request_blocks(self) -> int:
        """The most that a request holds: its cells, and at first the saved state that it resumes from."""
        return 2 * self.blocks + self.state_blocks

    def start_of(self, position: int) -> int:
        return position - position % self.positions

    def cell_of(self, position: int, cells: Sequence[int]) -> Sequence[int]:
        """The blocks for `position`, among those of a request's two `cells`."""
        first = position // self.positions % 2 * self.blocks
        return cells[first : first + self.blocks]

    def changed(self, start: int, end: int) -> slice:
        """The blocks of `end`'s cell that one lacks who has the positions before `start`."""
        cell_start = self.start_of(end)
        last = self.state_blocks - (cell_start - end) * self.log_blocks // self.positions  # rounded up
        if cell_start > start:
            return slice(0, last)
        return slice(self.state_blocks + (start - cell_start) * self.log_blocks // self.positions, last)


class StateBlocks(NamedTuple):
    """What a chunk of a recurrent model is told of its request's state."""

    cells: Sequence[int]
    copied_before: Sequence[int] = ()  # the forward: some blocks, then as many that they are copied to
    copied_after: Sequence[int] = ()
