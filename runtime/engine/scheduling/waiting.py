"""The sequences that wait for a slot in an engine, which of them starts next, and which running one makes way.

A lower priority goes first. Equal priorities start in the order that they came, except those of a large caller: one
that wants over an eighth of the slots. Once a large caller has a slot the others go first, and it gives up all but one
to callers that have none.

So that none starves, the sequence that has waited longest is promoted above all priorities, once it has been overtaken
and urgent ones keep coming. Only one is promoted at a time, so the urgent ones lose at most one slot.
"""

import time
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterator
from typing import TypeVar

from runtime.sequences.sequence import LEAST_PRIORITY, Sequence

PROMOTED_AFTER = 32  # An overtaken sequence is promoted after this many arrivals that outrank it.
_PROMOTED = LEAST_PRIORITY - 1

_Key = TypeVar("_Key", bound=Hashable)
_Queues = OrderedDict[Hashable, OrderedDict[Sequence, None]]  # Each caller has a queue.


def _count_down(counts: Counter[_Key], key: _Key) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


class WaitingQueue:
    def __init__(self, slots: int) -> None:
        self._large_above = max(1, slots // 8)
        self._by_priority: dict[int, _Queues] = {}
        self._priorities: list[int] = []  # These are the keys of `_by_priority`, most urgent first.
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()  # longest waiting first
        self._running: dict[Sequence, None] = {}  # oldest first
        self._waiting_by_caller: Counter[Hashable] = Counter()
        self._running_by_caller: Counter[Hashable] = Counter()
        self._running_by_priority: Counter[int] = Counter()
        self._overtaken: Sequence | None = None  # the longest waiting, if a more urgent one has started before it
        self._urgent_arrivals = 0  # This many sequences that outrank `_overtaken` have arrived since it was set.

    def __len__(self) -> int:
        return len(self._waiting)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._enqueue(sequence)
        if self._overtaken and sequence.priority < self._overtaken.priority:
            self._urgent_arrivals += 1
            has_promoted = _PROMOTED in self._by_priority or _PROMOTED in self._running_by_priority
            if self._urgent_arrivals >= PROMOTED_AFTER and not has_promoted:
                self._promote(self._overtaken)

    def _enqueue(self, sequence: Sequence) -> None:
        if sequence.priority not in self._by_priority:
            insort(self._priorities, sequence.priority)
        queues = self._by_priority.setdefault(sequence.priority, OrderedDict())
        queues.setdefault(sequence.caller, OrderedDict())[sequence] = None
        self._waiting[sequence] = None
        self._waiting_by_caller[sequence.caller] += 1

    def _promote(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.priority = _PROMOTED
        self._enqueue(sequence)

    def put_back(self, sequence: Sequence) -> None:
        """Queues a preempted sequence, before those of its priority that have never run."""
        self._enqueue(sequence)
        queues = self._by_priority[sequence.priority]
        queues[sequence.caller].move_to_end(sequence, last=False)
        queues.move_to_end(sequence.caller, last=False)

    def remove(self, sequence: Sequence) -> None:
        queues = self._by_priority[sequence.priority]
        del queues[sequence.caller][sequence]
        if not queues[sequence.caller]:
            del queues[sequence.caller]
        if not queues:
            del self._by_priority[sequence.priority]
            del self._priorities[bisect_left(self._priorities, sequence.priority)]
        del self._waiting[sequence]
        _count_down(self._waiting_by_caller, sequence.caller)
        if sequence is self._overtaken:
            self._overtaken = None

    def give_slot(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self._running[sequence] = None
        self._running_by_caller[sequence.caller] += 1
        self._running_by_priority[sequence.priority] += 1
        sequence.scheduled_at = sequence.scheduled_at or time.monotonic()
        longest_waiting = next(iter(self._waiting), sequence)
        if self._overtaken is None and sequence.priority < longest_waiting.priority:
            self._overtaken = longest_waiting
            self._urgent_arrivals = 0

    def free_slot(self, sequence: Sequence) -> None:
        del self._running[sequence]
        _count_down(self._running_by_caller, sequence.caller)
        _count_down(self._running_by_priority, sequence.priority)

    def _slots_if_large(self, caller: Hashable) -> int:
        slots = self._running_by_caller[caller]
        return slots if slots + self._waiting_by_caller[caller] > self._large_above else 0

    def next_in_turn(self, passed: Container[Hashable] = ()) -> Sequence | None:
        """The sequence that should start next, leaving out the sequences and the callers in `passed`.

        It has the most urgent priority that waits, so none of another can take the room that those wait for.
        """
        if not self._by_priority:
            return None
        best = None
        fewest_slots = float("inf")
        for caller, queue in self._by_priority[self._priorities[0]].items():
            slots = self._slots_if_large(caller)
            if slots >= fewest_slots or caller in passed:
                continue
            if first := next((sequence for sequence in queue if sequence not in passed), None):
                best = first
                fewest_slots = slots
            if fewest_slots == 0:
                break
        return best

    def last_in_turn(self) -> Sequence:
        """The running sequence to preempt first: the youngest of the least urgent."""
        if len(self._running_by_priority) == 1:
            return next(reversed(self._running))
        return max(reversed(self._running), key=lambda each: each.priority)

    def outranks_a_running_one(self) -> bool:
        """Whether a sequence waits that is more urgent than one that runs."""
        return bool(self._priorities and self._running) and self._priorities[0] < self.last_in_turn().priority

    def slots_as_urgent_as(self, sequence: Sequence) -> int:
        """How many running sequences are at least as urgent as `sequence`."""
        return sum(count for priority, count in self._running_by_priority.items() if priority <= sequence.priority)

    def has_slot_for(self, sequence: Sequence, slots: int) -> bool:
        """Whether one of `slots` is free, or is owed to `sequence` by one that is still running."""
        if len(self._running) < slots or self.slots_as_urgent_as(sequence) < slots:
            return True
        return self._of_a_large_caller(sequence) is not None

    def makes_way_for(self, sequence: Sequence) -> Sequence | None:
        """The running sequence that owes `sequence` its slot, if there is one."""
        if not self._running:
            return None
        if (last := self.last_in_turn()).priority > sequence.priority:
            return last
        return self._of_a_large_caller(sequence)

    def _of_a_large_caller(self, sequence: Sequence) -> Sequence | None:
        """The running sequence of the same priority that the largest caller gives up for `sequence`."""
        if self._running_by_caller[sequence.caller] or not self._running_by_caller:
            return None
        largest = max(self._running_by_caller, key=self._slots_if_large)
        if self._slots_if_large(largest) <= 1:
            return None
        owing = (each for each in reversed(self._running) if each.caller == largest)
        return next((each for each in owing if each.priority == sequence.priority), None)
