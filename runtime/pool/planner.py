"""The pool's scheduler: a state machine that takes events and the time, and gives commands.

A request alternates between a draft and a target batch. As soon as one is dispatched, the request is
eligible for the other, so that its KV is restored while its predecessor computes. A batch goes
filling -> ready -> computing -> exporting, and keeps its requests' blocks pinned until the end.

Only committed KV is written back. Every write to a host position therefore carries the same values,
and copies from different workers need no order among themselves.
"""

from collections.abc import Sequence as Items

from runtime.engine.depth import Acceptance
from runtime.engine.drafters import draft_chunk
from runtime.engine.protocol import EngineStats
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Draws
from runtime.paged_kv.block_pool import BlockPool
from runtime.pool.admission import Admission
from runtime.pool.batching import Opening
from runtime.pool.policies import Policy
from runtime.pool.state import DRAFT, TARGET, Bank, Batch, Item, Request, StageSpec, Transfer, Worker

Command = Transfer | Batch  # answer with `copied`, and for a batch to run, with `computed`


class Planner:
    def __init__(
        self,
        specs: Items[StageSpec],
        workers: Items[Items[Worker]],
        policy: Policy,
        max_tokens: int,
        max_depth: int,
        residency: bool,
    ) -> None:
        """`specs` and `workers` are by stage. `max_tokens` bounds a forward's rows."""
        self.specs, self.workers, self._policy = specs, workers, policy
        self.max_tokens, self.residency = max(max_tokens, max_depth + 2), residency
        self.depth = self.max_depth = max_depth
        # Enough to fill both banks of every worker.
        self.concurrency = sum(2 * len(pool) * spec.max_batch for spec, pool in zip(specs, workers, strict=True))
        self.stats, self.acceptance = EngineStats(), Acceptance()
        self.evictions, self.exposed_kv_wait = 0, [0.0, 0.0]
        self.next_batch_id = 0
        self._admission = Admission(specs, self.concurrency, max_depth)
        self.waiting, self.requests = self._admission.waiting, self._admission.requests
        self.eligible: tuple[dict[Request, None], ...] = ({}, {})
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
        self.eligible[request.stage].pop(request, None)
        self._unplan(request)
        for worker in (worker for pool in self.workers for worker in pool if request in worker.idle):
            del worker.idle[request]
            worker.pool.release(sequence.tables.pop(worker.pool))
        self._admission.release(request)

    def plan(self, now: float) -> list[Command]:
        """Call it once after each group of events."""
        self._admit(now)
        progressed = True
        while progressed:  # a dispatch opens opportunities for the other stage, and for its own standby bank
            progressed = False
            for stage in (TARGET, DRAFT):
                available = (worker for worker in self.workers[stage] if worker.up)
                for worker in sorted(available, key=lambda each: each.free_at(now)):
                    progressed |= self._serve(worker, now)
        commands, self._commands = self._commands, []
        return commands

    def _admit(self, now: float) -> None:
        while victim := self._admission.in_the_way():
            self.remove(victim.sequence)
            self.waiting.put_back(victim.sequence)
            self.stats.preemptions += 1
        while request := self._admission.admit_next(now):
            self.eligible[TARGET][request] = None

    def _serve(self, worker: Worker, now: float) -> bool:
        """Tops up the worker's standby batch, prepares it, and runs it if it can. True if that moved any request on."""
        batch, limit = worker.standby, self.specs[worker.stage].max_batch
        if self.eligible[worker.stage] and (len(batch.items) < limit if batch else len(worker.batches) < 2):
            self._policy.fill(Opening(self, worker, now))
            batch = worker.standby
        if batch is None:
            return False
        if batch.unsourced:
            self._restore(batch)
        if not (batch.unsourced or batch.restores):
            batch.bank = Bank.READY
        # Line 10. A full batch may queue behind the running one; any other stays open for more requests.
        neighbour = worker.shares_device_with
        busy = (worker.computing and (len(batch.items) < limit or neighbour)) or (neighbour and neighbour.computing)
        if batch.waiting or busy:
            return False
        if batch.bank is Bank.FILLING:
            if batch.unblocked_at is None:
                batch.unblocked_at = worker.free_at(now)
            return False
        self._dispatch(batch, now)
        return True

    def _restore(self, batch: Batch) -> None:
        stage, ranges = batch.worker.stage, []
        for request, item in batch.items.items():
            if item.sourced or (request.exports[stage] and item.table.computed < request.reached[stage]):
                continue  # what it lacks is still on its way to the host
            item.sourced = True
            batch.unsourced -= 1
            extent = request.extents[stage]
            if extent.valid > item.table.computed:
                ranges.append((item, item.table.computed, extent.valid))
                self.stats.migrations += request.last_worker[stage] is not batch.worker
        if ranges:
            self._transfer(Transfer(batch, False, ranges))

    def _transfer(self, transfer: Transfer) -> None:
        worker = transfer.batch.worker
        for item, _, _ in transfer.ranges:
            item.request.extents[worker.stage].copies += 1
            worker.pins[item.request] += 1
        moved = transfer.tokens * self.specs[worker.stage].token_bytes
        self.stats.d2h_bytes += moved * transfer.to_host
        self.stats.h2d_bytes += moved * (not transfer.to_host)
        transfer.batch.restores += not transfer.to_host
        worker.transfers.append(transfer)
        self._commands.append(transfer)

    def _dispatch(self, batch: Batch, now: float) -> None:
        worker, stage, spare = batch.worker, batch.worker.stage, self.max_tokens - batch.rows
        if batch.unblocked_at is not None:
            self.exposed_kv_wait[stage] += max(0.0, now - batch.unblocked_at)  # equation G.1
        for request, item in list(batch.items.items()):
            sequence = request.sequence
            item.depth = min(item.depth, self._most_drafts(sequence))
            if stage == DRAFT and item.depth <= 0:
                self._reroute(request, TARGET)
                continue
            # A draft's host KV may include the last committed token, whose logits are needed all the same.
            item.start = min(item.table.computed, (sequence.unscored_from or sequence.committed) - 1)
            extra = max(0, min(len(sequence.tokens) - item.start - item.rows, spare))  # KV that a failure lost
            spare -= extra
            item.end = min(len(sequence.tokens), item.start + item.rows + extra)
            if item.end < len(sequence.tokens):
                sequence.drop_tail()
                item.end, item.depth = min(item.end, sequence.committed), 0
            if stage == TARGET:
                self.stats.recomputed_tokens += max(0, min(request.reached[stage], item.end) - item.start)
                item.chunk = sequence.chunk(item.start, item.end, item.table)
            else:
                item.chunk = draft_chunk(sequence, item.start, item.end, item.table, self.specs[DRAFT].vocab_size)
        if not batch.items:
            return
        batch.rows = sum(item.end - item.start for item in batch.items.values())
        cost, depth = self.specs[stage].forward_cost, max(item.depth for item in batch.items.values())
        batch.predicted_seconds = cost(batch.rows) + max(0, depth - 1) * cost(len(batch.items))
        batch.ends_at = worker.free_at(now) + batch.predicted_seconds
        batch.bank = Bank.COMPUTING
        for request, item in batch.items.items():
            sequence = request.sequence
            request.planned, request.running, request.ready_at = None, item, batch.ends_at
            request.last_worker[stage] = worker
            drafts_next = stage == TARGET and item.end == len(sequence.tokens) and self._most_drafts(sequence) > 1
            request.stage = DRAFT if drafts_next else TARGET
            if stage == DRAFT or drafts_next:  # a target batch after a target batch is planned once this one has ended
                self.eligible[request.stage][request] = None
        self._commands.append(batch)

    def _most_drafts(self, sequence: Sequence) -> int:
        return min(sequence.max_len - 1, self.specs[DRAFT].context + 1) - sequence.committed

    def started(self, batch: Batch, at: float) -> None:
        """Equation 4, from the observed start."""
        batch.ends_at = at + batch.predicted_seconds
        for request in batch.items:
            request.ready_at = batch.ends_at

    def computed(self, batch: Batch, results: Items[Draws], now: float) -> list[Sequence]:
        """Takes each item's drafts or draws. Returns the sequences that gained tokens."""
        worker, stage, advanced, ranges = batch.worker, batch.worker.stage, [], []
        batch.bank = Bank.EXPORTING
        for (request, item), draws in zip(batch.items.items(), results, strict=True):
            sequence, table = request.sequence, item.table
            self._predecessor_ended(request, now)
            if request.ended:
                continue
            table.computed = item.end + max(0, item.depth - 1)
            if stage == DRAFT:
                sequence.propose(list(draws.tokens))
            elif self._verify(item, draws):
                advanced.append(sequence)
            if worker.pool.prefix_caching:
                worker.pool.publish(table, sequence.hashes(worker.pool.block_size))
            if sequence.finish_reason:
                self.remove(sequence)
                continue
            committed, extent = min(table.computed, sequence.committed), request.extents[stage]
            request.reached[stage] = max(request.reached[stage], committed)
            self._admission.grow(request)
            storable = min(committed, len(extent.blocks) * worker.pool.block_size)  # the rest may be computed again
            if storable > extent.valid:
                ranges.append((item, extent.valid, storable))
                request.exports[stage] += 1
            if request.planned is None:
                self.eligible[request.stage].setdefault(request)
        if ranges:
            self._transfer(transfer := Transfer(batch, True, ranges))
            exported_at = now + self.specs[stage].copy_cost(transfer.tokens)
            for item, _, _ in ranges:
                item.request.exported_at[stage] = exported_at
        else:
            self._retire(batch)
        return advanced

    def _verify(self, item: Item, draws: Draws) -> bool:
        sequence, counts = item.request.sequence, item.request.sequence.speculation
        accepted, verified = counts.accepted_tokens, counts.verified_drafts
        sequence.verify(item.chunk, draws)
        self.acceptance.observe(counts.accepted_tokens - accepted, counts.verified_drafts - verified, memory=1000)
        return bool(draws.tokens or sequence.finish_reason)

    def _predecessor_ended(self, request: Request, now: float) -> None:
        request.running, request.ready_at = None, now
        if request.planned:
            request.planned.batch.waiting -= 1

    def copied(self, transfer: Transfer, arrived: bool = True) -> None:
        batch, worker = transfer.batch, transfer.batch.worker
        worker.transfers.remove(transfer)
        batch.restores -= not transfer.to_host
        for item, _, end in transfer.ranges:
            request, extent = item.request, item.request.extents[worker.stage]
            request.exports[worker.stage] -= transfer.to_host
            if arrived and transfer.to_host:
                extent.valid = max(extent.valid, end)
            elif arrived:
                item.table.computed = max(item.table.computed, end)
            self.specs[worker.stage].host.copy_retired(extent)
            self._unpin(worker, request)
        if transfer.to_host:
            self._retire(batch)

    def _retire(self, batch: Batch) -> None:
        batch.worker.batches.remove(batch)
        for request in batch.items:
            self._unpin(batch.worker, request)

    def _unpin(self, worker: Worker, request: Request) -> None:
        worker.pins[request] -= 1
        if worker.pins[request]:
            return
        del worker.pins[request]
        if self.residency and not request.ended:
            worker.idle[request] = None
        else:
            worker.pool.release(request.sequence.tables.pop(worker.pool))

    def _unplan(self, request: Request) -> None:
        item, request.planned = request.planned, None
        if item is None:
            return
        batch = item.batch
        del batch.items[request]
        batch.rows -= item.rows
        batch.waiting -= request.running is not None
        batch.unsourced -= not item.sourced
        self._unpin(batch.worker, request)
        if not batch.items:
            batch.worker.batches.remove(batch)

    def _reroute(self, request: Request, stage: int) -> None:
        self._unplan(request)
        self.eligible[request.stage].pop(request, None)
        request.stage = stage
        self.eligible[stage][request] = None

    def failed(self, worker: Worker, now: float) -> None:
        """Forgets all that a dead worker held or owed. Its requests go on from the host store, or by recomputation."""
        self._commands = [each for each in self._commands if each not in worker.transfers]  # not yet sent
        for transfer in list(worker.transfers):
            self.copied(transfer, arrived=False)
        for batch in reversed(list(worker.batches)):
            computing = batch.bank is Bank.COMPUTING
            for request in list(batch.items):
                if not request.ended:
                    self._reroute(request, worker.stage)
                if computing:
                    request.running, request.ready_at = None, now
            if computing:
                self._retire(batch)
        for request in worker.idle:
            del request.sequence.tables[worker.pool]
        worker.idle.clear()
        worker.pool = BlockPool(worker.pool.num_blocks, worker.pool.block_size, worker.pool.prefix_caching)
        worker.up = False
        self.stats.worker_restarts += 1
