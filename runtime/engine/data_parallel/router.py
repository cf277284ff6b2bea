"""Which replica takes each sequence. Integers only: no tensors, clock or I/O.

A sequence goes to the replica with the least work, counted in tokens, where a prompt that the replica has not cached
counts as work too. A replica is given little more than it can run, so none waits behind a slow one.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from runtime.engine.scheduling.waiting import WaitingQueue
from runtime.sequences.sequence import Sequence

_EXPECTED_OUTPUT = 256  # the most tokens that a sequence is expected to go on for
_MISS_WEIGHT = 2  # computing a prefix again adds work, while a longer queue only moves it


@dataclass(eq=False)
class Replica:
    index: int
    seats: int  # the sequences that it may hold
    cache_blocks: int
    up: bool = True
    work: dict[Sequence, int] = field(default_factory=dict)  # the tokens that each of its sequences still costs
    load: int = 0  # their sum
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # blocks that it likely has, oldest first

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self.load += tokens - self.work.get(sequence, 0)
        self.work[sequence] = tokens

    def cached_blocks(self, hashes: list[bytes]) -> int:
        return next((index for index, name in enumerate(hashes) if name not in self.prefixes), len(hashes))

    def remember(self, hashes: list[bytes]) -> None:
        for name in reversed(hashes):  # as in its own cache, a prefix is evicted from its end
            self.prefixes[name] = None
            self.prefixes.move_to_end(name)
        while len(self.prefixes) > self.cache_blocks:
            self.prefixes.popitem(last=False)


def _expected_output(sequence: Sequence) -> int:
    return min(sequence.max_len - sequence.committed, _EXPECTED_OUTPUT)


class Router:
    def __init__(self, replicas: list[Replica], block_size: int, prefix_caching: bool) -> None:
        self.replicas = replicas
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self.waiting = WaitingQueue(min(replica.seats for replica in replicas))
        self.places: dict[Sequence, Replica] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> Replica | None:
        """Returns the replica that had it."""
        if (replica := self.places.get(sequence)) is None:
            self.waiting.remove(sequence)
            return None
        if self._prefix_caching:  # a conversation's next turn begins with this answer
            replica.remember(sequence.hashes(self._block_size))
        self._unplace(sequence)
        return replica

    def _unplace(self, sequence: Sequence) -> None:
        replica = self.places.pop(sequence)
        replica.load -= replica.work.pop(sequence)
        self.waiting.free_slot(sequence)

    def advanced(self, sequence: Sequence) -> None:
        """It has gained tokens, so its prompt is done."""
        self.places[sequence].charge(sequence, _expected_output(sequence))

    def lose(self, replica: Replica) -> None:
        """Its sequences go on elsewhere from their committed tokens, before those that have not started."""
        for sequence in reversed(list(replica.work)):
            self._unplace(sequence)
            self.waiting.put_back(sequence)
        replica.prefixes.clear()
        replica.up = False

    def place(self) -> Iterator[tuple[Sequence, Replica]]:
        """Each waiting sequence that can start now, and where."""
        while sequence := self.waiting.next_in_turn():
            up = [replica for replica in self.replicas if replica.up]
            choices = [replica for replica in up if len(replica.work) < replica.seats]
            if not choices and self.waiting.makes_way_for(sequence):  # the replica's own scheduler makes room
                choices = up
            if not choices:
                return
            yield sequence, self._place(sequence, choices)

    def _place(self, sequence: Sequence, choices: list[Replica]) -> Replica:
        size = self._block_size
        hashes = sequence.reusable_hashes(size) if self._prefix_caching else []
        missing = {replica: sequence.committed - size * replica.cached_blocks(hashes) for replica in choices}
        replica = min(choices, key=lambda each: each.load + _MISS_WEIGHT * missing[each])
        replica.charge(sequence, missing[replica] + _expected_output(sequence))
        replica.remember(hashes)
        self.places[sequence] = replica
        self.waiting.give_slot(sequence)
        return replica
