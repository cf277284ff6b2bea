"""The sequences that wait for a seat in an engine, and who holds the seats.

A caller's sequences start in the order that they came. So do all callers', until one holds an eighth of the seats:
then those with fewer go first, and it gives a seat up to a caller that has none.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterator

from runtime.engine.sequence import Sequence


class WaitingRoom:
    def __init__(self, seats: int) -> None:
        self._share = max(1, seats // 8)
        self._lines: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()  # by caller
        self._seats: Counter[Hashable] = Counter()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def add(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.caller, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """A preempted sequence goes before those that have never run."""
        self.add(sequence)
        self._lines[sequence.caller].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.caller, last=False)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.caller]
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.caller]

    def seat(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._seats[sequence.caller] += 1

    def unseat(self, sequence: Sequence) -> None:
        self._seats[sequence.caller] -= 1
        if not self._seats[sequence.caller]:
            del self._seats[sequence.caller]

    def next_in_turn(self, passed: Container[Hashable] = ()) -> Sequence | None:
        """`passed` has the sequences, and the callers, to look beyond."""
        best, fewest_shares = None, float("inf")
        for caller, line in self._lines.items():
            shares = self._seats[caller] // self._share
            if shares >= fewest_shares or caller in passed:
                continue
            if first := next((sequence for sequence in line if sequence not in passed), None):
                best, fewest_shares = first, shares
            if fewest_shares == 0:
                break
        return best

    def makes_way_for(self, sequence: Sequence) -> Container[Hashable]:
        """The caller that owes `sequence` a seat, if there is one."""
        if self._seats[sequence.caller]:
            return ()
        return [caller for caller, seats in self._seats.most_common(1) if seats > self._share]
