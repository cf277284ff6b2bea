"""The pool's scheduler: a state machine that takes events and the time, and gives commands.

A request alternates between a draft and a target batch. As soon as one is dispatched, the request is
eligible for the other, so that its KV is restored while its predecessor computes. A batch goes
filling -> ready -> computing -> exporting, and keeps its requests' blocks pinned until the end.
"""

from collections import abc

from runtime.model.chunk import Proposal, SampledTokens
from runtime.pool import transfers
from runtime.pool.admission import Admission
from runtime.pool.batching import Opportunity
from runtime.pool.chunks import make_chunks
from runtime.pool.policies import Policy
from runtime.pool.state import DRAFT, TARGET, Bank, PoolBatch, PoolState, Transfer, Worker
from runtime.pool.tuning import round_seconds
from runtime.sequences.sequence import Sequence
from runtime.speculation.depth import DepthController, best_depth
from runtime.speculation.speculator import Speculator

Command = Transfer | PoolBatch  # The engine answers a transfer with `copied`, and a batch with `drafted` or `verified`.
_BANKS = 2  # Each worker has room for this many batches.
_RETUNE_EVERY = 8  # The depth is chosen again after this many target batches.
_HOPEFUL_ACCEPTANCE = 0.9  # Probes are frequent if drafts would pay at this acceptance.
_HOPELESS_PROBE_EVERY = 4 * _RETUNE_EVERY  # Otherwise, one probe comes in this many target batches.


class Planner:
    def __init__(self, state: PoolState, policy: Policy, controller: DepthController | None = None) -> None:
        """Without a `controller`, every round has the state's `max_depth`."""
        self.state = state
        self.stats = state.stats
        self.speculator = Speculator(controller=controller)
        slots = (len(workers) * spec.max_batch for spec, workers in zip(state.specs, state.workers, strict=True))
        self.concurrency = _BANKS * sum(slots)
        self._policy = policy
        self._admission = Admission(state.specs, self.concurrency, state.max_depth)
        self.waiting = self._admission.waiting
        self.requests = self._admission.requests
        self.exposed_kv_wait = [0.0, 0.0]  # seconds, by side
        self._commands: list[Command] = []
        self._target_batches = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a request. Its blocks and host space are freed once every command that touches them has finished."""
        if (request := self.requests.get(sequence)) is None:
            self.waiting.remove(sequence)
            return
        request.ended = True
        sequence.drop_tail()
        self.state.withdraw(request)
        for workers in self.state.workers:
            for worker in workers:
                if request in worker.idle:
                    worker.release(request)
        self._admission.release(request)

    def plan(self, now: float) -> list[Command]:
        """The commands that can be issued now. The engine asks once after each group of events."""
        self._admit(now)
        progressed = True
        while progressed:  # A dispatch opens opportunities for the other side, and for its own standby bank.
            progressed = False
            for side in (TARGET, DRAFT):
                available = [worker for worker in self.state.workers[side] if worker.up]
                for worker in sorted(available, key=lambda each: each.free_at(now)):
                    progressed |= self._serve(worker, now)
        if not self.requests:
            self._check_accounts()
        commands, self._commands = self._commands, []
        return commands

    def _check_accounts(self) -> None:
        """With no request left, only the batches and copies that are still in flight may hold blocks."""
        for spec, workers in zip(self.state.specs, self.state.workers, strict=True):
            spec.host.check_accounts()
            for worker in workers:
                worker.cache.check_accounts(request.sequence.tables[worker.cache] for request in worker.pins)

    def _admit(self, now: float) -> None:
        while victim := self._admission.in_the_way():
            self.remove(victim.sequence)
            self.waiting.put_back(victim.sequence)
            self.stats.preemptions += 1
        while request := self._admission.admit_next(now):
            self.state.send_to(TARGET, request)

    def _serve(self, worker: Worker, now: float) -> bool:
        """Tops up the worker's standby batch, restores its KV, and runs it if it can. Returns whether it ran."""
        if self._could_take_more(worker):
            opportunity = Opportunity(self.state, worker, now)
            self._policy.fill(opportunity)
            worker.offered = -1 if opportunity.lacked_blocks else self.state.changes
        if (batch := worker.standby) is None:
            return False

        if batch.unsourced and (restore := transfers.restore(self.state, batch)):
            self._commands.append(restore)
        if not (batch.unsourced or batch.restores):
            batch.bank = Bank.READY

        # A batch runs once it has its inputs, its device and its KV (line 10 of Algorithm 1).
        if batch.waiting or not self._has_device(batch):
            return False
        if batch.bank is Bank.FILLING:
            if batch.unblocked_at is None:
                batch.unblocked_at = worker.free_at(now)
            return False
        self._dispatch(batch, now)
        return True

    def _could_take_more(self, worker: Worker) -> bool:
        if not self.state.eligible[worker.side]:
            return False
        if (batch := worker.standby) is None:
            return len(worker.batches) < _BANKS
        has_news = worker.offered != self.state.changes
        return has_news and not self._is_full(batch)

    def _is_full(self, batch: PoolBatch) -> bool:
        return len(batch.items) >= self.state.specs[batch.worker.side].max_batch

    def _has_device(self, batch: PoolBatch) -> bool:
        """Whether the batch may be sent. A full one may queue behind the running one; any other stays open."""
        worker = batch.worker
        if neighbour := worker.shares_device_with:
            return not (worker.computing or neighbour.goes_before(batch))
        return not worker.computing or self._is_full(batch)

    def _dispatch(self, batch: PoolBatch, now: float) -> None:
        state = self.state
        worker = batch.worker
        side = worker.side
        if batch.unblocked_at is not None:
            self.exposed_kv_wait[side] += max(0.0, now - batch.unblocked_at)  # equation G.1
        make_chunks(state, batch, self.speculator)
        if not batch.items:
            return
        requests = len(batch.items)
        batch.forwards = max([item.depth for item in batch.items.values()]) or 1  # A target's batch is one forward.
        costs = state.specs[side].costs
        batch.predicted_seconds = costs.drafting(requests, batch.forwards, batch.keys, batch.rows - requests)
        batch.ends_at = worker.free_at(now) + batch.predicted_seconds
        batch.bank = Bank.COMPUTING
        for request, item in batch.items.items():
            request.planned = None
            request.running = item
            request.ready_at = batch.ends_at
            request.last_worker[side] = worker
            request.side = TARGET
            can_draft = side == TARGET and item.chunk.sampled and request.drafts_until > request.sequence.committed + 1
            if can_draft and (state.depth or state.probes):
                request.side = DRAFT
                state.probes -= not state.depth
            if request.side != side:  # A second target batch in a row is planned once the first has ended.
                state.eligible[request.side][request] = None
        state.changes += 1
        self._commands.append(batch)

    def started(self, batch: PoolBatch, at: float) -> None:
        """Predicts the batch's end from its observed start (equation 4). On a GPU it may still be in a queue."""
        ahead = (other.ends_at for other in batch.worker.computing if other.id < batch.id)
        batch.ends_at = max([at, *ahead]) + batch.predicted_seconds
        for request in batch.items:
            request.ready_at = batch.ends_at

    def timed(self, batch: PoolBatch, seconds: float) -> None:
        """Corrects the costs of the batch's side, and now and then chooses the depth again."""
        costs = self.state.specs[batch.worker.side].costs
        rows = len(batch.items) if batch.forwards > 1 else batch.rows
        costs.observe(rows, costs.forward(rows, batch.keys) * seconds / batch.predicted_seconds, batch.keys)
        if self.speculator.controller and batch.worker.side == TARGET:
            if self._target_batches % _RETUNE_EVERY == 0 and self.requests:
                self._choose_depth(self.speculator.controller, len(batch.items), batch.keys / len(batch.items))
            self._target_batches += 1

    def _choose_depth(self, controller: DepthController, batch: int, context: float) -> None:
        state = self.state
        workers = [len(each) for each in state.workers]
        load = state.specs, workers, len(self.requests), context
        rounds = [round_seconds(*load, depth) for depth in range(state.max_depth + 1)]
        token_seconds = controller.choose_from(rounds)
        state.depth = controller.depth
        state.least_chance = controller.least_chance(batch, token_seconds * workers[TARGET])
        # At depth 0 one request tries a draft, to find out whether drafts have become good, or cheap.
        is_due = self._target_batches % _HOPELESS_PROBE_EVERY == 0
        state.probes = int(not state.depth and (is_due or best_depth(rounds, _HOPEFUL_ACCEPTANCE)[0] > 0))

    def drafted(self, batch: PoolBatch, proposals: abc.Sequence[Proposal], now: float) -> None:
        self._end(batch, now)
        max_depth = self.state.max_depth
        least_chance = self.state.least_chance
        for (request, item), proposal in zip(batch.items.items(), proposals, strict=True):
            if request.ended:
                continue
            item.table.computed = item.end
            if not item.depth:
                continue
            item.table.computed += item.depth - 1  # The last draft is never an input.
            sequence = request.sequence
            forced = sequence.forced_from(sequence.committed)[:max_depth] if sequence.constraint else ()
            if least_chance is None:
                self.speculator.join(sequence, proposal, item.depth, forced)
            else:
                self.speculator.join(sequence, proposal, min(max_depth, sequence.room), forced)
                sequence.keep_drafts(sum([chance >= least_chance for chance in sequence.chances()]))
        self._hand_on(batch, now)

    def verified(self, batch: PoolBatch, results: abc.Sequence[SampledTokens], now: float) -> list[Sequence]:
        """Commits a target batch's tokens, and returns the sequences that gained any."""
        self._end(batch, now)
        cache = batch.worker.cache
        advanced = []
        for (request, item), sampled in zip(batch.items.items(), results, strict=True):
            if request.ended:
                continue
            sequence = request.sequence
            item.table.computed = item.end
            self.speculator.verify(sequence, item.chunk, sampled)
            if sampled.tokens or sequence.finish_reason:
                advanced.append(sequence)
            if sequence.finish_reason:
                cache.publish(item.table, sequence.hashes(cache.block_size))
                self.remove(sequence)
        self.speculator.learn_acceptance()
        self._hand_on(batch, now)
        return advanced

    def _end(self, batch: PoolBatch, now: float) -> None:
        batch.bank = Bank.EXPORTING
        self.state.changes += 1
        # Copies run beside compute, so only now is it sure that they come after the chunks.
        batch.worker.cache.chunks_sent(item.table for item in batch.items.values())
        for request in batch.items:
            request.running = None
            request.ready_at = now
            if request.planned:
                request.planned.batch.waiting -= 1

    def _hand_on(self, batch: PoolBatch, now: float) -> None:
        """Sends each request of an ended batch on, and offers its new KV to the prefix cache and the host."""
        cache = batch.worker.cache
        publishes = cache.prefix_caching or cache.groups.have_windows
        for request, item in batch.items.items():
            if request.ended:
                continue
            sequence = request.sequence
            table = item.table
            if request.planned is None:
                self.state.eligible[request.side][request] = None
            if sequence.committed > request.roomy_until:
                self._admission.grow(request)
            # A window or a state moves on with the published blocks. Other generated KV can wait until it is freed.
            is_due = item.start < sequence.prompt_len or not cache.groups.keep_all
            if publishes and is_due and table.computed // cache.block_size > table.published:
                cache.publish(table, sequence.hashes(cache.block_size))
        if write_back := transfers.write_back(self.state, batch, now):
            self._commands.append(write_back)
        else:
            self.state.retire(batch)

    def copied(self, transfer: Transfer) -> None:
        transfers.finish(self.state, transfer, arrived=True)

    def failed(self, worker: Worker, now: float) -> None:
        """Forgets all that a dead worker held or owed. Its requests go on from the host store, or by recomputation."""
        self._commands = [each for each in self._commands if each.id not in worker.transfers]
        for transfer in list(worker.transfers.values()):
            transfers.finish(self.state, transfer, arrived=False)
        for batch in reversed(list(worker.batches)):
            self._give_up(batch, now)
        for request in worker.idle:
            del request.sequence.tables[worker.cache]
        worker.idle.clear()
        worker.cache = worker.cache.emptied()
        worker.up = False
        self.stats.worker_restarts += 1

    def _give_up(self, batch: PoolBatch, now: float) -> None:
        """Sends a dead worker's batch back to its side. A standby batch is freed when its last request leaves."""
        was_computing = batch.bank is Bank.COMPUTING
        for request in list(batch.items):
            if not request.ended:
                self.state.send_to(batch.worker.side, request)
            if was_computing:
                request.running = None
                request.ready_at = now
        if was_computing:
            self.state.retire(batch)
