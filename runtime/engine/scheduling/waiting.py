"""The sequences that wait for a seat in an engine, and who holds the seats.

Sequences start in the order that they came, but for those of a large caller: one that wants over an eighth of the
seats. Once it has a seat the others go first, and it gives up all but one to callers that have none.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterator

from runtime.sequences.sequence import Sequence


class WaitingQueue:
    def __init__(self, seats: int) -> None:
        self._large_above = max(1, seats // 8)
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

    def _seats_if_large(self, caller: Hashable) -> int:
        seats = self._seats[caller]
        return seats if seats + len(self._lines.get(caller, ())) > self._large_above else 0

    def next_in_turn(self, passed: Container[Hashable] = ()) -> Sequence | None:
        """`passed` has the sequences, and the callers, to look beyond."""
        best, fewest_seats = None, float("inf")
        for caller, line in self._lines.items():
            seats = self._seats_if_large(caller)
            if seats >= fewest_seats or caller in passed:
                continue
            if first := next((sequence for sequence in line if sequence not in passed), None):
                best, fewest_seats = first, seats
            if fewest_seats == 0:
                break
        return best

    def makes_way_for(self, sequence: Sequence) -> Container[Hashable]:
        """The caller that owes `sequence` a seat, if there is one."""
        if self._seats[sequence.caller] or not self._seats:
            return ()
        largest = max(self._seats, key=self._seats_if_large)
        return [largest] if self._seats_if_large(largest) > 1 else ()
