"""Which requests are in a pool, and their room in the host stores.

The paper reserves a request's whole length at once (equation E.1). A chat may run to the end of the context, so here
room is reserved some way ahead and grows with the request.
"""

from collections import abc

from runtime.engine.scheduling.waiting import WaitingQueue
from runtime.pool.state import DRAFT, TARGET, PoolRequest, SideSpec
from runtime.sequences.sequence import Sequence

RESERVED_AHEAD = 256  # A new request gets room for this many tokens beyond those that it has.
_MOST_DEFAULT_HOST_BYTES = 32 * 2**30


def default_host_bytes(free_bytes: int) -> int:
    return min(free_bytes // 4, _MOST_DEFAULT_HOST_BYTES)


class Admission:
    def __init__(self, specs: abc.Sequence[SideSpec], concurrency: int, max_depth: int) -> None:
        self._specs = specs
        self._concurrency = concurrency
        self._round_tokens = max_depth + 1  # the most tokens that a round commits
        self.waiting = WaitingQueue(specs[TARGET].max_batch)
        self.requests: dict[Sequence, PoolRequest] = {}  # oldest first
        self._outgrown: dict[PoolRequest, None] = {}  # These requests found no room for their next round.
        self._arrivals = 0

    def _positions_to_hold(self, sequence: Sequence, side: int, ahead: int) -> int:
        return min(sequence.committed + ahead, sequence.max_len - 1, self._specs[side].context)

    def _blocks_to_start(self, sequence: Sequence, side: int) -> int:
        return self._specs[side].host.groups.host_blocks(self._positions_to_hold(sequence, side, RESERVED_AHEAD))

    def admit_next(self, now: float) -> PoolRequest | None:
        sequence = self.waiting.next_in_turn()
        # A preempted sequence has tables until the last command on it has finished.
        if sequence is None or sequence.tables or self._outgrown:
            return None
        if not self.waiting.has_slot_for(sequence, self._concurrency):
            return None
        target_spec = self._specs[TARGET]
        if target_spec.host.will_publish(target_spec.offered_hashes(sequence)):
            return None
        if any(self._blocks_to_start(sequence, side) > spec.host.num_free for side, spec in enumerate(self._specs)):
            return None
        draft, target = (
            spec.host.reserve(self._positions_to_hold(sequence, side, RESERVED_AHEAD), spec.hit_on_host(sequence))
            for side, spec in enumerate(self._specs)
        )
        assert draft and target
        self._arrivals += 1
        self.waiting.give_slot(sequence)
        last_input = sequence.max_len - 1
        drafter = self._specs[DRAFT].drafter
        limits = min(last_input + drafter.block, drafter.context), min(last_input, target_spec.context)
        drafts_until = min(last_input, drafter.drafts_until)
        request = PoolRequest(sequence, self._arrivals, (draft, target), limits, drafts_until, ready_at=now)
        request.inputs_at = now
        request.reached = [draft.valid, target.valid]
        self.requests[sequence] = request
        return request

    def release(self, request: PoolRequest) -> None:
        del self.requests[request.sequence]
        self.waiting.free_slot(request.sequence)
        self._outgrown.pop(request, None)
        for spec, extent in zip(self._specs, request.extents, strict=True):
            spec.host.release(extent, spec.offered_hashes(request.sequence))

    def grow(self, request: PoolRequest) -> None:
        """Makes room for the request's next round. If a store is full, admission stops until there is that room."""
        grown = [
            spec.host.grow(request.extents[side], self._positions_to_hold(request.sequence, side, self._round_tokens))
            for side, spec in enumerate(self._specs)
        ]
        if all(grown):
            self._outgrown.pop(request, None)
            rooms = (extent.covered for extent in request.extents)
            short = [room for room, limit in zip(rooms, request.limits, strict=True) if room < limit]
            request.has_room_until = min(short) - self._round_tokens if short else request.sequence.max_len
        else:
            self._outgrown[request] = None

    def _lacks(self, side: int, blocks: int) -> bool:
        """Whether a side's store lacks that many blocks, even with those that are about to come free."""
        host = self._specs[side].host
        return blocks > host.num_free and blocks > host.num_free + host.retiring

    def in_the_way(self) -> PoolRequest | None:
        """The request to preempt, so that the others can grow or a newcomer can start."""
        for request in list(self._outgrown):
            self.grow(request)
        for side, spec in enumerate(self._specs):
            missing = 0
            for request in self._outgrown:
                positions = self._positions_to_hold(request.sequence, side, self._round_tokens)
                missing += spec.host.missing(request.extents[side], positions)
            if self._lacks(side, missing):
                return self.requests[self.waiting.last_in_turn()]
        newcomer = self.waiting.next_in_turn()
        if newcomer is None or not self.waiting.has_slot_for(newcomer, self._concurrency):
            return None
        lacks_room = any(self._lacks(side, self._blocks_to_start(newcomer, side)) for side in (DRAFT, TARGET))
        victim = self.waiting.makes_way_for(newcomer) if lacks_room else None
        return self.requests[victim] if victim else None
