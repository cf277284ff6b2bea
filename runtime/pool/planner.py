"""The pool's scheduler: a state machine that takes events and the time, and gives commands.

A request alternates between a draft and a target batch. As soon as one is dispatched, the request is
eligible for the other, so that its KV is restored while its predecessor computes. A batch goes
filling -> ready -> computing -> exporting, and keeps its requests' blocks pinned until the end.

Only committed KV is written back. Every write to a host position therefore carries the same values,
and copies from different workers need no order among themselves. A recurrent model's cell is the exception: it is
overwritten at both ends, so its request waits for each write-back.
"""

from collections.abc import Iterable
from collections.abc import Sequence as Items

from runtime.engine.depth import Acceptance
from runtime.engine.drafters import draft_chunk
from runtime.engine.judge import Judge
from runtime.engine.protocol import EngineStats
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Drafts, Draws
from runtime.pool.admission import Admission
from runtime.pool.batching import Opening
from runtime.pool.policies import Policy
from runtime.pool.state import DRAFT, TARGET, Bank, Batch, Item, Request, StageSpec, Transfer, Worker

Command = Transfer | Batch  # answer with `copied`, and for a batch to run, with `drafted` or `verified`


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
        self.judge = Judge()
        self.least_chance: float | None = None  # that pays for a draft's row, if each request is to have its own depth
        self.evictions, self.exposed_kv_wait = 0, [0.0, 0.0]
        self.next_batch_id = 0
        self._admission = Admission(specs, self.concurrency, max_depth)
        self.waiting, self.requests = self._admission.waiting, self._admission.requests
        self.eligible: tuple[dict[Request, None], ...] = ({}, {})
        self._commands: list[Command] = []
        self._changes = 0  # to who is eligible, and to when they are ready
        self.probes = 0  # requests that may still be drafted for while the depth is 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its blocks and host space go once every command that touches them has finished."""
        if (request := self.requests.get(sequence)) is None:
            self.waiting.remove(sequence)
            return
        request.ended, self._changes = True, self._changes + 1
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
            self._changes += 1

    def _serve(self, worker: Worker, now: float) -> bool:
        """Tops up the worker's standby batch, prepares it, and runs it if it can. True if that moved any request on."""
        batch, limit = worker.standby, self.specs[worker.stage].max_batch
        has_room = len(batch.items) < limit if batch else len(worker.batches) < 2
        if self.eligible[worker.stage] and has_room and (batch is None or worker.offered != self._changes):
            self._policy.fill(opening := Opening(self, worker, now))
            worker.offered = -1 if opening.lacked_blocks else self._changes
            batch = worker.standby
        if batch is None:
            return False
        if batch.unsourced:
            self._restore(batch)
        if not (batch.unsourced or batch.restores):
            batch.bank = Bank.READY
        # Line 10. A full batch may queue behind the running one; any other stays open for more requests.
        neighbour = worker.shares_device_with
        may_queue = len(batch.items) == limit and not neighbour
        device_taken = (worker.computing and not may_queue) or (neighbour and neighbour.goes_before(batch))
        if batch.waiting or device_taken:
            return False
        if batch.bank is Bank.FILLING:
            if batch.unblocked_at is None:
                batch.unblocked_at = worker.free_at(now)
            return False
        self._dispatch(batch, now)
        return True

    def _restore(self, batch: Batch) -> None:
        stage, ranges, is_recurrent = batch.worker.stage, [], bool(self.specs[batch.worker.stage].host.cells)
        for request in list(batch.unsourced):
            item, extent = batch.items[request], request.extents[stage]
            if request.exports[stage] and (is_recurrent or item.table.computed < request.reached[stage]):
                continue  # what it lacks, or would overwrite, is still on its way to the host
            del batch.unsourced[request]
            if extent.valid > item.table.computed:
                ranges.append((item, item.table.computed, extent.valid))
                self.stats.migrations += request.last_worker[stage] is not batch.worker
        if ranges:
            self._transfer(batch, False, ranges)

    def _transfer(self, batch: Batch, to_host: bool, ranges: list[tuple[Item, int, int]]) -> Transfer:
        worker, stage = batch.worker, batch.worker.stage
        copied_tokens = self.specs[stage].host.copied_tokens
        transfer = Transfer(batch, to_host, ranges, sum([copied_tokens(start, end) for _, start, end in ranges]))
        for item, _, _ in transfer.ranges:
            item.request.extents[stage].copies += 1
            worker.pins[item.request] += not transfer.to_host  # its batch holds a write-back's blocks until the end
        moved = transfer.tokens * self.specs[stage].token_bytes
        self.stats.d2h_bytes += moved * transfer.to_host
        self.stats.h2d_bytes += moved * (not transfer.to_host)
        transfer.batch.restores += not transfer.to_host
        worker.transfers.append(transfer)
        self._commands.append(transfer)
        return transfer

    def _dispatch(self, batch: Batch, now: float) -> None:
        worker, stage, spec = batch.worker, batch.worker.stage, self.specs[batch.worker.stage]
        if batch.unblocked_at is not None:
            self.exposed_kv_wait[stage] += max(0.0, now - batch.unblocked_at)  # equation G.1
        self._cut_chunks(batch)
        if not batch.items:
            return
        forwards = max([item.depth for item in batch.items.values()]) or 1
        reading_keys = forwards * batch.keys * spec.key_seconds
        forward_seconds = spec.forward_cost(batch.rows) + (forwards - 1) * spec.forward_cost(len(batch.items))
        batch.predicted_seconds, batch.forwards = forward_seconds + reading_keys, forwards
        batch.ends_at = ends_at = worker.free_at(now) + batch.predicted_seconds
        batch.bank = Bank.COMPUTING
        for request, item in batch.items.items():
            request.planned, request.running, request.ready_at = None, item, ends_at
            request.last_worker[stage] = worker
            request.stage = DRAFT if stage == TARGET and self._drafts_next(item) else TARGET
            if request.stage != stage:  # a target batch after a target batch is planned once this one has ended
                self.eligible[request.stage][request] = None
        self._changes += 1
        self._commands.append(batch)

    def _cut_chunks(self, batch: Batch) -> None:
        """Now that every predecessor has ended: the positions that each request computes."""
        drafting, vocab_size = batch.worker.stage == DRAFT, self.specs[DRAFT].vocab_size
        spare, rows, keys = self.max_tokens - batch.rows, 0, 0
        for request, item in list(batch.items.items()):
            sequence, table = request.sequence, item.table
            if drafting and item.depth > (most_drafts := request.drafts_until - sequence.committed):
                item.depth = most_drafts
                if most_drafts <= 0:
                    self._reroute(request, TARGET)
                    continue
            if not drafting:
                self._fit_drafts(item)
            # A draft's host KV may include the last committed token, whose logits are needed all the same.
            last_cached = (sequence.unscored_from or sequence.committed) - 1
            start, end = table.computed if table.computed < last_cached else last_cached, len(sequence.tokens)
            if (ungranted := end - start - item.rows) > 0:  # KV that a failure lost, or the rest of a prompt
                if ungranted > spare:
                    sequence.drop_tail()
                    end, item.depth = min(start + item.rows + max(0, spare), sequence.committed), 0
                spare -= min(ungranted, max(0, spare))
            if end - start > 1 and (cut := table.chunk_end(end)) < min(end, sequence.committed):
                sequence.drop_tail()
                end, item.depth = cut, 0
            if drafting:
                item.chunk = draft_chunk(sequence, start, end, item.depth, table, vocab_size)
            else:
                item.chunk = sequence.chunk(start, end, table)
                if start < request.reached[TARGET]:
                    self.stats.recomputed_tokens += min(request.reached[TARGET], end) - start
            item.start, item.end = start, end
            rows, keys = rows + end - start, keys + end
        batch.rows, batch.keys = rows, keys

    def _fit_drafts(self, item: Item) -> None:
        """A copy may be longer than the round that its blocks were reserved for."""
        sequence, pool = item.request.sequence, item.batch.worker.pool
        held = len(item.table.blocks) * pool.block_size
        if len(sequence.tokens) > held and not pool.reserve(item.table, len(sequence.tokens)):
            sequence.keep_drafts(held - sequence.committed)
        if sequence.constraint:
            self._prefer_forced(item)

    def _prefer_forced(self, item: Item) -> None:
        """Tokens that a grammar forces take the place of drafts that do not begin with them."""
        sequence, committed = item.request.sequence, item.request.sequence.committed
        forced = sequence.forced_from(committed)[: self.max_depth]  # host space is reserved for such a round
        is_drafted = sequence.tokens[committed : committed + len(forced)] == forced
        if not is_drafted and item.batch.worker.pool.reserve(item.table, committed + len(forced)):
            sequence.drop_tail()
            sequence.propose(forced)

    def _drafts_next(self, item: Item) -> bool:
        sequence = item.request.sequence
        if item.end < len(sequence.tokens) or item.request.drafts_until - sequence.committed <= 1:
            return False
        if not self.depth and self.probes:
            self.probes -= 1
            return True
        return self.depth > 0

    def started(self, batch: Batch, at: float) -> None:
        """Equation 4, from the observed start. On a GPU that is its launch, and it may be queued behind another."""
        ahead = (other.ends_at for other in batch.worker.computing if other.id < batch.id)
        batch.ends_at = ends_at = max([at, *ahead]) + batch.predicted_seconds
        for request in batch.items:
            request.ready_at = ends_at

    def drafted(self, batch: Batch, results: Items[Drafts], now: float) -> None:
        self._end(batch, now)
        for (request, item), drafts in zip(batch.items.items(), results, strict=True):
            if not request.ended:
                item.table.computed = item.end + item.depth - 1 if item.depth else item.end
                if item.depth:
                    self._propose(request.sequence, drafts, item.depth)
        self._export(batch, now)

    def _propose(self, sequence: Sequence, drafts: Drafts, depth: int) -> None:
        self.judge.add_drafts(sequence, drafts)
        if self.least_chance is None:
            self.judge.add_copy(sequence, depth - sequence.tail)
            return
        self.judge.add_copy(sequence, min(self.max_depth - sequence.tail, sequence.room))
        sequence.keep_drafts(sum(chance >= self.least_chance for chance in sequence.chances()))

    def verified(self, batch: Batch, results: Items[Draws], now: float) -> list[Sequence]:
        """Returns the sequences that gained tokens."""
        self._end(batch, now)
        advanced = []
        for (request, item), draws in zip(batch.items.items(), results, strict=True):
            if request.ended:
                continue
            sequence, item.table.computed = request.sequence, item.end
            self.judge.verify(sequence, item.chunk, draws)
            if draws.tokens or sequence.finish_reason:
                advanced.append(sequence)
            if sequence.finish_reason:
                batch.worker.pool.publish(item.table, sequence.hashes(batch.worker.pool.block_size))
                self.remove(sequence)
        # Probes are rare, so older evidence has to give way to them sooner.
        self.acceptance.observe(*self.judge.take_counts(), memory=1000 if self.depth else 16)
        self._export(batch, now)
        return advanced

    def _end(self, batch: Batch, now: float) -> None:
        batch.bank, self._changes = Bank.EXPORTING, self._changes + 1
        batch.worker.pool.chunks_sent(
            item.table for item in batch.items.values()
        )  # only now, as copies run beside them
        for request in batch.items:
            request.running, request.ready_at = None, now
            if request.planned:
                request.planned.batch.waiting -= 1

    def _export(self, batch: Batch, now: float) -> None:
        if not (ranges := self._unsaved_ranges(batch)):
            self._retire(batch)
            return
        stage = batch.worker.stage
        transfer = self._transfer(batch, True, ranges)
        exported_at = now + self.specs[stage].copy_cost(transfer.tokens)
        for item, _, _ in ranges:
            item.request.exports[stage] += 1
            item.request.exported_at[stage] = exported_at

    def _unsaved_ranges(self, batch: Batch) -> list[tuple[Item, int, int]]:
        """Each request goes on, and its new KV is offered to the prefix cache and the host."""
        stage, pool, ranges = batch.worker.stage, batch.worker.pool, []
        size = pool.block_size
        # A lone draft worker's KV has nowhere to migrate. It saves whole blocks, and would compute the rest again.
        is_alone = stage == DRAFT and self.residency and len(self.workers[DRAFT]) == 1
        is_recurrent = bool(self.specs[stage].host.cells)
        saved_together = size if is_alone and not is_recurrent else 1
        for request, item in batch.items.items():
            if request.ended:
                continue
            sequence, table, extent = request.sequence, item.table, request.extents[stage]
            if request.planned is None:
                self.eligible[request.stage].setdefault(request)
            if sequence.committed > request.roomy_until:
                self._admission.grow(request)
            committed = table.computed if table.computed < sequence.committed else sequence.committed
            if pool.prefix_caching and committed // size > table.published:
                pool.publish(table, sequence.hashes(size))
            committed -= committed % saved_together
            if is_recurrent and committed == sequence.committed:  # the next chunk begins with the last token
                committed -= 1
            if committed > request.reached[stage]:
                request.reached[stage] = committed
            storable = min(committed, len(extent.blocks) * size)  # the rest may be computed again
            if storable > extent.valid and table.can_resume_at(storable):
                ranges.append((item, extent.valid, storable))
        return ranges

    def copied(self, transfer: Transfer, arrived: bool = True) -> None:
        batch, worker, stage = transfer.batch, transfer.batch.worker, transfer.batch.worker.stage
        worker.transfers.remove(transfer)
        copy_retired = self.specs[stage].host.copy_retired
        for item, _, end in transfer.ranges:
            request, extent = item.request, item.request.extents[stage]
            if transfer.to_host:
                request.exports[stage] -= 1
                if arrived and end > extent.valid:
                    extent.valid = end
                elif not arrived and extent.cell:  # which may be half overwritten
                    extent.valid = 0
            else:
                if arrived and end > item.table.computed:
                    item.table.restored(end)
                self._unpin(worker, (request,))
            copy_retired(extent)
        if transfer.to_host:
            self._retire(batch)
        else:
            batch.restores -= 1

    def _retire(self, batch: Batch) -> None:
        batch.worker.batches.remove(batch)
        self._unpin(batch.worker, batch.items)

    def _unpin(self, worker: Worker, requests: Iterable[Request]) -> None:
        pins = worker.pins
        for request in requests:
            if (others := pins.pop(request) - 1) > 0:
                pins[request] = others
            elif self.residency and not request.ended:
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
        batch.unsourced.pop(request, None)
        self._unpin(batch.worker, (request,))
        if not batch.items:
            batch.worker.batches.remove(batch)

    def _reroute(self, request: Request, stage: int) -> None:
        self._unplan(request)
        self.eligible[request.stage].pop(request, None)
        request.stage, self._changes = stage, self._changes + 1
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
        worker.pool = worker.pool.emptied()
        worker.up = False
        self.stats.worker_restarts += 1
