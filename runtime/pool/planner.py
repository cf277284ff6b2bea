"""The pool's scheduler: a state machine that takes events and the time, and gives commands.

A request alternates between a draft and a target batch. As soon as one is dispatched, the request is
eligible for the other, so that its KV is restored while its predecessor computes. A batch goes
filling -> ready -> computing -> exporting, and keeps its requests' blocks pinned until the end. `ahead.py` says how the
two batches overlap when the pool drafts ahead.
"""

from collections import abc

from runtime.model.chunk import Chunk, Proposal, SampledTokens
from runtime.pool import ahead, transfers
from runtime.pool.admission import Admission
from runtime.pool.batching import Opportunity
from runtime.pool.chunks import make_chunks
from runtime.pool.policies import Policy
from runtime.pool.state import (
    BANKS,
    DRAFT,
    NO_CHUNK,
    TARGET,
    Bank,
    Item,
    PoolBatch,
    PoolRequest,
    PoolState,
    Transfer,
    Worker,
)
from runtime.pool.tuning import Tuner
from runtime.sequences.sequence import Sequence
from runtime.speculation.speculator import NO_PROPOSAL, Speculator

Command = Transfer | PoolBatch  # The engine answers a transfer with `copied`, and a batch with `drafted` or `verified`.


class Planner:
    def __init__(self, state: PoolState, policy: Policy, tuner: Tuner | None = None) -> None:
        """Without a `tuner`, the state's depth and guesses stay as they are."""
        self.state = state
        self.stats = state.stats
        self.speculator = Speculator(controller=tuner.controller if tuner else None)
        self._tuner = tuner
        slots = (len(workers) * spec.max_batch for spec, workers in zip(state.specs, state.workers, strict=True))
        self.concurrency = BANKS * sum(slots)
        self._policy = policy
        self._admission = Admission(state.specs, self.concurrency, state.max_depth)
        self.waiting = self._admission.waiting
        self.requests = self._admission.requests
        self.exposed_kv_wait = [0.0, 0.0]  # Each side's batches have waited these seconds for their KV alone.
        self._commands: list[Command] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a request. Its blocks and host space are freed once every command that touches them has finished."""
        if (request := self.requests.get(sequence)) is None:
            self.waiting.remove(sequence)
            return
        self._stop(request)
        self._admission.release(request)

    def _stop(self, request: PoolRequest) -> None:
        request.ended = True
        request.sequence.drop_tail()
        self.state.withdraw(request)
        for workers in self.state.workers:
            for worker in workers:
                if request in worker.idle:
                    worker.release(request)

    def plan(self, now: float) -> list[Command]:
        """The commands that can be issued now. The engine asks once after each group of events."""
        self._admit(now)
        if self._tuner:
            self._tuner.retune_for_load(self.requests)
        if self.state.num_guesses:
            for workers in self.state.workers:
                ahead.assign_homes(workers, self.requests.values())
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
                tables = (request.sequence.tables[worker.cache] for request in worker.pins)
                borrowed = (block for batch in worker.batches for block in batch.spare_blocks)
                worker.cache.check_accounts(tables, borrowed)

    def _admit(self, now: float) -> None:
        while victim := self._admission.in_the_way():
            self.remove(victim.sequence)
            self.waiting.put_back(victim.sequence)
            self.stats.preemptions += 1
        while request := self._admission.admit_next(now):
            self.state.send_to(TARGET, request)
            if self._goes_first(request.sequence):
                self.state.put_first(request)

    def _goes_first(self, sequence: Sequence) -> bool:
        """Whether a newcomer passes the less urgent. Only a batch's worth may, or the others would never run."""
        if sequence.priority == self.waiting.last_in_turn().priority:
            return False
        return self.waiting.slots_as_urgent_as(sequence) <= self.state.specs[TARGET].max_batch

    def _serve(self, worker: Worker, now: float) -> bool:
        """Tops up the worker's standby batch, restores its KV, and runs it if it can. Returns whether it ran."""
        if self._could_take_more(worker):
            opportunity = Opportunity(self.state, worker, now)
            self._policy.fill(opportunity)
            # Blocks come free without raising `changes`, so a batch that lacked them is offered again in any case.
            worker.filled_at_change = -1 if opportunity.lacked_blocks else self.state.changes
        if (batch := worker.standby) is None:
            return False

        if batch.awaiting_restore and (restore := transfers.restore(self.state, batch)):
            self._commands.append(restore)
        if not (batch.awaiting_restore or batch.restores):
            batch.bank = Bank.READY

        # A batch runs once it has its inputs, its device and its KV (line 10 of Algorithm 1).
        if batch.waiting or not self._has_device(batch):
            return False
        if self.state.specs[worker.side].lead and any(request.exports[TARGET] for request in batch.items):
            return False  # A head's features are still on their way to the host.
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
            return len(worker.batches) < BANKS
        has_news = worker.filled_at_change != self.state.changes
        return has_news and not self._is_full(batch)

    def _is_full(self, batch: PoolBatch) -> bool:
        return len(batch.items) >= self.state.specs[batch.worker.side].max_batch

    def _has_device(self, batch: PoolBatch) -> bool:
        """Whether the batch may be sent. A full one may queue behind the running one; any other stays open."""
        worker = batch.worker
        if neighbour := worker.shares_device_with:
            return not (worker.computing or neighbour.goes_before(batch))
        if worker.side == TARGET and not self.state.verifying.keys().isdisjoint(batch.items):
            return ahead.can_follow(batch)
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
        if side == TARGET and state.verifying:
            ahead.add_followers(state, batch)
        batch.forwards = max([item.depth for item in batch.items.values()]) or 1  # A target's batch is one forward.
        batch.predicted_seconds = self._predicted_seconds(batch)
        batch.sent_at = starts_at = worker.free_at(now)
        batch.ends_at = starts_at + batch.predicted_seconds
        batch.bank = Bank.COMPUTING
        for request, item in batch.items.items():
            request.planned = None
            request.running = item
            request.ready_at = starts_at if batch.followers else batch.ends_at
            request.last_worker[side] = worker
            request.side = TARGET
            samples = item.chunk.sampled or request in batch.followers
            can_draft = side == TARGET and samples and request.drafts_until > request.sequence.committed + 1
            if can_draft and (state.depth or state.probes):
                request.side = DRAFT
                if not state.depth:
                    state.probes -= 1
                item.drafts_ahead = state.num_guesses > 0
            if request.side != side:  # A second target batch in a row is planned once the first has ended.
                state.eligible[request.side][request] = None
        if state.num_guesses and not batch.followers:
            ahead.begin_verifying(state, batch, now)
        state.changes += 1
        self._commands.append(batch)

    def _predicted_seconds(self, batch: PoolBatch) -> float:
        costs = self.state.specs[batch.worker.side].costs
        if batch.branches:
            return costs.drafting_ahead(batch.rows, batch.keys, batch.forwards, batch.branches, batch.branch_keys)
        requests = len(batch.items)
        return costs.drafting(requests, batch.forwards, batch.keys, batch.rows - requests)

    def started(self, batch: PoolBatch, at: float) -> None:
        """Predicts the batch's end from its observed start (equation 4). On a GPU it may still be in a queue."""
        before = (other.ends_at for other in batch.worker.computing if other.id < batch.id)
        batch.ends_at = max([at, *before]) + batch.predicted_seconds
        for request, item in batch.items.items():
            if request.running is item and not item.drafts_ahead:
                request.ready_at = batch.ends_at

    def timed(self, batch: PoolBatch, seconds: float, now: float) -> None:
        """Corrects the costs of the batch's side, and lets the tuner choose again now and then."""
        costs = self.state.specs[batch.worker.side].costs
        rows = batch.branches or (len(batch.items) if batch.forwards > 1 else batch.rows)
        keys = batch.branch_keys or batch.keys
        if rows and seconds:
            # A batch may be several forwards, so one forward is taken to be out by the same factor as the batch.
            forward_seconds = costs.forward(rows, keys) * seconds / batch.predicted_seconds
            costs.observe(rows, forward_seconds, keys)
        if self._tuner and batch.worker.side == DRAFT:
            self._tuner.after_a_draft_batch(batch.predicted_seconds, seconds, now - batch.sent_at)
        elif self._tuner:
            self._tuner.after_a_target_batch(self.requests, len(batch.items), batch.keys / len(batch.items))

    def drafted(self, batch: PoolBatch, proposals: abc.Sequence[Proposal], now: float) -> None:
        """Takes a draft batch's answer. `proposals` has one for each item, and then those of the batch's branches."""
        self._end(batch, now)
        drafter = self.state.specs[DRAFT].drafter
        branches = iter(proposals[len(batch.items) :])
        for (request, item), proposal in zip(batch.items.items(), proposals, strict=False):
            if item.guesses.counts:
                ahead.keep_branches(item, branches)
                if request not in self.state.verifying:
                    self._join_guessed_drafts(request, in_time=False)
            elif not request.ended:
                item.table.computed = drafter.kept_after(item.end, item.depth)
                if item.depth:
                    self._join(request.sequence, proposal, item.depth)
        self._hand_on(batch, now)

    def _join(self, sequence: Sequence, proposal: Proposal, depth: int) -> None:
        max_depth = self.state.max_depth
        least_chance = self.state.least_chance
        forced = sequence.forced_from(sequence.committed)[:max_depth] if sequence.constraint else ()
        if least_chance is None:
            self.speculator.join(sequence, proposal, depth, forced)
        else:
            self.speculator.join(sequence, proposal, min(max_depth, sequence.room), forced)
            sequence.keep_drafts(sum([chance >= least_chance for chance in sequence.chances()]))

    def _drafts_for_verdict(self, request: PoolRequest, in_time: bool) -> Proposal:
        """The drafts that were made ahead for the request's last verdict, if any were."""
        guessed, request.guessed = request.guessed, None
        if guessed is None:
            return NO_PROPOSAL
        tokens = request.sequence.tokens
        proposal = guessed.get((len(tokens) - 1, tokens[-1]), NO_PROPOSAL)
        is_hit = proposal is not NO_PROPOSAL
        self.stats.ahead_hits += is_hit
        self.stats.ahead_misses += not is_hit
        self.stats.ahead_late += is_hit and not in_time
        return proposal

    def _join_guessed_drafts(self, request: PoolRequest, in_time: bool) -> None:
        """Gives a request its next drafts, once it has both its verdict and its guesses. A miss does not wait."""
        sequence = request.sequence
        if request.ended or sequence.tail:  # A tail is left if the target failed before its verdict.
            request.guessed = None
            return
        proposal = self._drafts_for_verdict(request, in_time)
        depth = max(len(proposal.tokens), self.state.depth)
        self._join(sequence, proposal, min(depth, sequence.room))

    def verified(self, batch: PoolBatch, results: abc.Sequence[SampledTokens], now: float) -> list[Sequence]:
        """Commits a target batch's tokens, and returns the sequences that gained any."""
        self._end(batch, now)
        cache = batch.worker.cache
        queued = next((each for each in batch.worker.batches if each.followers), None)
        advanced = []
        saved_last = []  # finished requests, whose last KV the host store is to keep as a prefix
        for (request, item), sampled in zip(batch.items.items(), results, strict=True):
            if not request.ended:
                sequence = request.sequence
                item.table.computed = item.end
                self.speculator.verify(sequence, item.chunk, sampled)
                if sampled.tokens or sequence.finish_reason:
                    advanced.append(sequence)
                if sequence.finish_reason:
                    cache.publish(item.table, sequence.hashes(cache.block_size))
                    self._stop(request)
                    if self.state.specs[TARGET].keeps_prefixes:
                        saved_last.append(request)
                    else:
                        self._admission.release(request)
            if queued and request in queued.followers:
                next_chunk = queued.followers[request].chunk_after(item.chunk, sampled.tokens)
                self._complete_follower(queued.items[request], next_chunk)
            elif request.guessed is not None:
                self._join_guessed_drafts(request, in_time=True)
        self.speculator.learn_acceptance()
        if queued:
            queued.followers = {}
            queued.rows = sum([len(item.chunk.tokens) for item in queued.items.values()])
            queued.predicted_seconds = self._predicted_seconds(queued)
            ahead.begin_verifying(self.state, queued, now)
        self._hand_on(batch, now)
        for request in saved_last:
            self._admission.release(request)
        return advanced

    def _complete_follower(self, item: Item, chunk: Chunk | None) -> None:
        """Does the accounts for a follower's chunk, which its worker has by now made from the same verdict."""
        request = item.request
        item.chunk = chunk = chunk or NO_CHUNK
        if not request.ended:
            drafts = chunk.tokens[1:]
            proposal = self._drafts_for_verdict(request, in_time=True)
            self.speculator.join(request.sequence, proposal, len(drafts), chosen=drafts)
            item.start, item.end = chunk.start, chunk.end
            own = request.sequence.chunk(item.start, item.end, item.table)  # This counts its token ids as uploaded.
            assert own.tokens == chunk.tokens and not own.history

    def _end(self, batch: PoolBatch, now: float) -> None:
        state = self.state
        batch.bank = Bank.EXPORTING
        state.changes += 1
        # Copies run beside compute, so only now is it sure that they come after the chunks.
        batch.worker.cache.chunks_sent(item.table for item in batch.items.values())
        batch.worker.cache.give_back(batch.spare_blocks)
        batch.spare_blocks = []
        for request, item in batch.items.items():
            if request.running is item:
                state.stop_running(request, now)
            else:
                del state.verifying[request]

    def _hand_on(self, batch: PoolBatch, now: float) -> None:
        """Sends each request of an ended batch on, and offers its new KV to the prefix cache and the host."""
        cache = batch.worker.cache
        publishes = cache.prefix_caching or cache.groups.have_windows
        for request, item in batch.items.items():
            if request.ended:
                continue
            sequence = request.sequence
            table = item.table
            if request.planned is None and request.running is None:
                self.state.eligible[request.side][request] = None
            if sequence.committed > request.has_room_until:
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
        state = self.state
        was_computing = batch.bank is Bank.COMPUTING
        for request, item in list(batch.items.items()):
            if was_verifying := state.verifying.get(request) is item:
                del state.verifying[request]
                request.guessed = None
            is_in_this_batch = request.planned is item or request.running is item
            if not request.ended and (is_in_this_batch or (was_verifying and not request.running)):
                state.send_to(batch.worker.side, request)
            if request.running is item:
                state.stop_running(request, now)
        if was_computing:
            state.retire(batch)
