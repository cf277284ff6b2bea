"""Chooses the replica for each sequence, with no tensors, clock or I/O.

A sequence goes to the replica with the least work, counted in tokens, where a prompt that the replica has not cached
counts as work too. A replica is given little more than it can run, so no sequence waits behind a slow one.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from runtime.engine.scheduling.waiting import WaitingQueue
from runtime.sequences.sequence import Sequence

_EXPECTED_OUTPUT = 256  # the most tokens that a sequence is expected to go on for
_MISS_WEIGHT = 2  # A cache miss counts double, since it adds work, while a longer queue only moves work.


@dataclass(eq=False)
class Replica:
    index: int
    slots: int  # how many sequences it may hold
    cache_blocks: int
    up: bool = True
    work: dict[Sequence, int] = field(default_factory=dict)  # the tokens that each of its sequences still costs
    load: int = 0  # the sum of `work`
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # likely cached blocks, oldest first

    def charge(self, sequence: Sequence, tokens: int) -> None:
        self.load += tokens - self.work.get(sequence, 0)
        self.work[sequence] = tokens

    def cached_blocks(self, hashes: list[bytes]) -> int:
        return next((index for index, each in enumerate(hashes) if each not in self.prefixes), len(hashes))

    def remember(self, hashes: list[bytes]) -> None:
        for block_hash in reversed(hashes):  # As in the replica's own cache, a prefix is evicted from its end.
            self.prefixes[block_hash] = None
            self.prefixes.move_to_end(block_hash)
        while len(self.prefixes) > self.cache_blocks:
            self.prefixes.popitem(last=False)


def _expected_output(sequence: Sequence) -> int:
    return min(sequence.max_len - sequence.committed, _EXPECTED_OUTPUT)


class Router:
    def __init__(self, replicas: list[Replica], block_size: int, prefix_caching: bool) -> None:
        self.replicas = replicas
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self.waiting = WaitingQueue(min(replica.slots for replica in replicas))
        self.places: dict[Sequence, Replica] = {}

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> Replica | None:
        """Removes a sequence, and returns its replica, or None if it was still waiting."""
        if (replica := self.places.get(sequence)) is None:
            self.waiting.remove(sequence)
            return None
        if self._prefix_caching:  # A conversation's next turn begins with this answer.
            replica.remember(sequence.hashes(self._block_size))
        self._unplace(sequence)
        return replica

    def _unplace(self, sequence: Sequence) -> None:
        replica = self.places.pop(sequence)
        replica.load -= replica.work.pop(sequence)
        self.waiting.free_slot(sequence)

    def advanced(self, sequence: Sequence) -> None:
        """Stops counting the prompt of a sequence that has gained tokens as work."""
        self.places[sequence].charge(sequence, _expected_output(sequence))

    def lose(self, replica: Replica) -> None:
        """Queues a failed replica's sequences again, ahead of those that have not started."""
        for sequence in reversed(list(replica.work)):
            self._unplace(sequence)
            self.waiting.put_back(sequence)
        replica.prefixes.clear()
        replica.up = False

    def place(self) -> Iterator[tuple[Sequence, Replica]]:
        """Yields each waiting sequence that can start now, with the replica that it is given to."""
        while sequence := self.waiting.next_in_turn():
            up = [replica for replica in self.replicas if replica.up]
            choices = [replica for replica in up if len(replica.work) < replica.slots]
            if not choices and self.waiting.has_slot_for(sequence, sum(replica.slots for replica in up)):
                choices = up  # The replica's scheduler will make room.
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
