"""The sequences that wait for a slot in an engine, and how many slots each caller holds.

Sequences start in the order that they came, except those of a large caller: one that wants over an eighth of the
slots. Once a large caller has a slot the others go first, and it gives up all but one to callers that have none.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterator

from runtime.sequences.sequence import Sequence


class WaitingQueue:
    def __init__(self, slots: int) -> None:
        self._large_above = max(1, slots // 8)
        self._queues: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()  # by caller
        self._slots: Counter[Hashable] = Counter()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for queue in self._queues.values() for sequence in queue)

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.caller, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """Queues a preempted sequence, before those that have never run."""
        self.add(sequence)
        self._queues[sequence.caller].move_to_end(sequence, last=False)
        self._queues.move_to_end(sequence.caller, last=False)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.caller]
        del queue[sequence]
        self._count -= 1
        if not queue:
            del self._queues[sequence.caller]

    def give_slot(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._slots[sequence.caller] += 1

    def free_slot(self, sequence: Sequence) -> None:
        self._slots[sequence.caller] -= 1
        if not self._slots[sequence.caller]:
            del self._slots[sequence.caller]

    def _slots_if_large(self, caller: Hashable) -> int:
        slots = self._slots[caller]
        return slots if slots + len(self._queues.get(caller, ())) > self._large_above else 0

    def next_in_turn(self, passed: Container[Hashable] = ()) -> Sequence | None:
        """The sequence that should start next, leaving out the sequences and the callers in `passed`."""
        best = None
        fewest_slots = float("inf")
        for caller, queue in self._queues.items():
            slots = self._slots_if_large(caller)
            if slots >= fewest_slots or caller in passed:
                continue
            if first := next((sequence for sequence in queue if sequence not in passed), None):
                best = first
                fewest_slots = slots
            if fewest_slots == 0:
                break
        return best

    def makes_way_for(self, sequence: Sequence) -> Container[Hashable]:
        """The caller that owes `sequence` a slot, if there is one."""
        if self._slots[sequence.caller] or not self._slots:
            return ()
        largest = max(self._slots, key=self._slots_if_large)
        return [largest] if self._slots_if_large(largest) > 1 else ()
