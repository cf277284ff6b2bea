"""The pool's scheduler: a state machine that takes events and the time, and gives commands.

A request alternates between a draft and a target batch. As soon as one is dispatched, the request is
eligible for the other, so that its KV is restored while its predecessor computes. A batch goes
filling -> ready -> computing -> exporting, and keeps its requests' blocks pinned until the end.
"""

from collections import abc

from runtime.model.chunk import Drafts, SampledTokens
from runtime.pool import transfers
from runtime.pool.admission import Admission
from runtime.pool.batching import Opening
from runtime.pool.board import Board
from runtime.pool.cutting import cut_chunks
from runtime.pool.policies import Policy
from runtime.pool.state import DRAFT, TARGET, Bank, Item, PoolBatch, Transfer, Worker
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import Acceptance
from runtime.speculation.judge import Judge

Command = Transfer | PoolBatch  # answer with `copied`, and for a batch to run, with `drafted` or `verified`
_BANKS = 2  # of each worker


class Planner:
    def __init__(self, board: Board, policy: Policy) -> None:
        self.board, self._policy = board, policy
        self.stats = board.stats
        seats = (len(workers) * spec.max_batch for spec, workers in zip(board.specs, board.workers, strict=True))
        self.concurrency = _BANKS * sum(seats)
        self._admission = Admission(board.specs, self.concurrency, board.max_depth)
        self.waiting = self._admission.waiting
        self.requests = self._admission.requests
        self.judge = Judge()
        self.acceptance = Acceptance()
        self.exposed_kv_wait = [0.0, 0.0]  # seconds, by side
        self._commands: list[Command] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its blocks and host space go once every command that touches them has finished."""
        if (request := self.requests.get(sequence)) is None:
            self.waiting.remove(sequence)
            return
        request.ended = True
        sequence.drop_tail()
        self.board.withdraw(request)
        for workers in self.board.workers:
            for worker in workers:
                if request in worker.idle:
                    worker.release(request)
        self._admission.release(request)

    def plan(self, now: float) -> list[Command]:
        """Call it once after each group of events."""
        self._admit(now)
        progressed = True
        while progressed:  # a dispatch opens opportunities for the other side, and for its own standby bank
            progressed = False
            for side in (TARGET, DRAFT):
                available = (worker for worker in self.board.workers[side] if worker.up)
                for worker in sorted(available, key=lambda each: each.free_at(now)):
                    progressed |= self._serve(worker, now)
        if not self.requests:
            self._check_accounts()
        commands, self._commands = self._commands, []
        return commands

    def _check_accounts(self) -> None:
        """With no request left, only the batches and copies that are still in flight may hold blocks."""
        for spec, workers in zip(self.board.specs, self.board.workers, strict=True):
            spec.host.check_accounts()
            for worker in workers:
                worker.cache.check_accounts(request.sequence.tables[worker.cache] for request in worker.pins)

    def _admit(self, now: float) -> None:
        while victim := self._admission.in_the_way():
            self.remove(victim.sequence)
            self.waiting.put_back(victim.sequence)
            self.stats.preemptions += 1
        while request := self._admission.admit_next(now):
            self.board.send_to(TARGET, request)

    def _serve(self, worker: Worker, now: float) -> bool:
        """Tops up the worker's standby batch, prepares it, and runs it if it can. True if it ran."""
        if self._could_take_more(worker):
            opening = Opening(self.board, worker, now)
            self._policy.fill(opening)
            worker.offered = -1 if opening.lacked_blocks else self.board.changes
        if (batch := worker.standby) is None:
            return False

        if batch.unsourced and (restore := transfers.restore(self.board, batch)):
            self._commands.append(restore)
        if not (batch.unsourced or batch.restores):
            batch.bank = Bank.READY

        # Line 10 of Algorithm 1: its inputs, its device and its KV.
        if batch.waiting or not self._has_device(batch):
            return False
        if batch.bank is Bank.FILLING:
            if batch.unblocked_at is None:
                batch.unblocked_at = worker.free_at(now)
            return False
        self._dispatch(batch, now)
        return True

    def _could_take_more(self, worker: Worker) -> bool:
        if not self.board.eligible[worker.side]:
            return False
        if (batch := worker.standby) is None:
            return len(worker.batches) < _BANKS
        has_news = worker.offered != self.board.changes
        return has_news and not self._is_full(batch)

    def _is_full(self, batch: PoolBatch) -> bool:
        return len(batch.items) >= self.board.specs[batch.worker.side].max_batch

    def _has_device(self, batch: PoolBatch) -> bool:
        """A full batch may queue behind the running one. Any other stays open for more requests."""
        worker = batch.worker
        if neighbour := worker.shares_device_with:
            return not (worker.computing or neighbour.goes_before(batch))
        return not worker.computing or self._is_full(batch)

    def _dispatch(self, batch: PoolBatch, now: float) -> None:
        worker, side = batch.worker, batch.worker.side
        if batch.unblocked_at is not None:
            self.exposed_kv_wait[side] += max(0.0, now - batch.unblocked_at)  # equation G.1
        cut_chunks(self.board, batch)
        if not batch.items:
            return
        self._predict_seconds(batch)
        batch.ends_at = worker.free_at(now) + batch.predicted_seconds
        batch.bank = Bank.COMPUTING
        for request, item in batch.items.items():
            request.planned = None
            request.running = item
            request.ready_at = batch.ends_at
            request.last_worker[side] = worker
            request.side = DRAFT if side == TARGET and self._drafts_next(item) else TARGET
            if request.side != side:  # a target batch after a target batch is planned once this one has ended
                self.board.eligible[request.side][request] = None
        self.board.changes += 1
        self._commands.append(batch)

    def _predict_seconds(self, batch: PoolBatch) -> None:
        """A draft batch's later forwards have one row for each request."""
        spec = self.board.specs[batch.worker.side]
        batch.forwards = max([item.depth for item in batch.items.values()]) or 1
        later_forwards = (batch.forwards - 1) * spec.forward_cost(len(batch.items))
        reading_keys = batch.forwards * batch.keys * spec.key_seconds
        batch.predicted_seconds = spec.forward_cost(batch.rows) + later_forwards + reading_keys

    def _drafts_next(self, item: Item) -> bool:
        board, sequence = self.board, item.request.sequence
        is_in_prefill = item.end < len(sequence.tokens)
        if is_in_prefill or item.request.drafts_until - sequence.committed <= 1:
            return False
        if not board.depth and board.probes:
            board.probes -= 1
            return True
        return board.depth > 0

    def started(self, batch: PoolBatch, at: float) -> None:
        """Equation 4, from the observed start. On a GPU that is its launch, and it may be queued behind another."""
        ahead = (other.ends_at for other in batch.worker.computing if other.id < batch.id)
        batch.ends_at = max([at, *ahead]) + batch.predicted_seconds
        for request in batch.items:
            request.ready_at = batch.ends_at

    def drafted(self, batch: PoolBatch, results: abc.Sequence[Drafts], now: float) -> None:
        self._end(batch, now)
        for (request, item), drafts in zip(batch.items.items(), results, strict=True):
            if request.ended:
                continue
            item.table.computed = item.end
            if item.depth:
                item.table.computed += item.depth - 1  # the last draft is never an input
                self._propose(request.sequence, drafts, item.depth)
        self._hand_on(batch, now)

    def _propose(self, sequence: Sequence, drafts: Drafts, depth: int) -> None:
        self.judge.add_drafts(sequence, drafts)
        if (least_chance := self.board.least_chance) is None:
            self.judge.add_copy(sequence, depth - sequence.tail)
            return
        self.judge.add_copy(sequence, min(self.board.max_depth - sequence.tail, sequence.room))
        sequence.keep_drafts(sum(chance >= least_chance for chance in sequence.chances()))

    def verified(self, batch: PoolBatch, results: abc.Sequence[SampledTokens], now: float) -> list[Sequence]:
        """Returns the sequences that gained tokens."""
        self._end(batch, now)
        cache = batch.worker.cache
        advanced = []
        for (request, item), draws in zip(batch.items.items(), results, strict=True):
            if request.ended:
                continue
            sequence = request.sequence
            item.table.computed = item.end
            self.judge.verify(sequence, item.chunk, draws)
            if draws.tokens or sequence.finish_reason:
                advanced.append(sequence)
            if sequence.finish_reason:
                cache.publish(item.table, sequence.hashes(cache.block_size))
                self.remove(sequence)
        # Probes are rare, so older evidence has to give way to them sooner.
        self.acceptance.observe(*self.judge.take_counts(), memory=1000 if self.board.depth else 16)
        self._hand_on(batch, now)
        return advanced

    def _end(self, batch: PoolBatch, now: float) -> None:
        batch.bank = Bank.EXPORTING
        self.board.changes += 1
        # Only now, since copies run beside the chunks.
        batch.worker.cache.chunks_sent(item.table for item in batch.items.values())
        for request in batch.items:
            request.running = None
            request.ready_at = now
            if request.planned:
                request.planned.batch.waiting -= 1

    def _hand_on(self, batch: PoolBatch, now: float) -> None:
        """Each request goes on, and its new KV is offered to the prefix cache and the host."""
        cache, eligible = batch.worker.cache, self.board.eligible
        publishes = cache.prefix_caching or cache.groups.have_windows  # A window moves on with the published blocks.
        for request, item in batch.items.items():
            if request.ended:
                continue
            sequence, table = request.sequence, item.table
            if request.planned is None:
                eligible[request.side].setdefault(request)
            if sequence.committed > request.roomy_until:
                self._admission.grow(request)
            if publishes and table.computed // cache.block_size > table.published:
                cache.publish(table, sequence.hashes(cache.block_size))
        if write_back := transfers.write_back(self.board, batch, now):
            self._commands.append(write_back)
        else:
            self.board.retire(batch)

    def copied(self, transfer: Transfer) -> None:
        transfers.finish(self.board, transfer, arrived=True)

    def failed(self, worker: Worker, now: float) -> None:
        """Forgets all that a dead worker held or owed. Its requests go on from the host store, or by recomputation."""
        self._commands = [each for each in self._commands if each not in worker.transfers]  # not yet sent
        for transfer in list(worker.transfers):
            transfers.finish(self.board, transfer, arrived=False)
        for batch in reversed(list(worker.batches)):
            self._give_up(batch, now)
        for request in worker.idle:
            del request.sequence.tables[worker.cache]
        worker.idle.clear()
        worker.cache = worker.cache.emptied()
        worker.up = False
        self.stats.worker_restarts += 1

    def _give_up(self, batch: PoolBatch, now: float) -> None:
        """A standby batch goes with its last request."""
        was_computing = batch.bank is Bank.COMPUTING
        for request in list(batch.items):
            if not request.ended:
                self.board.send_to(batch.worker.side, request)
            if was_computing:
                request.running = None
                request.ready_at = now
        if was_computing:
            self.board.retire(batch)
