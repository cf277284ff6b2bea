"""The engine for draft and target pools: carries the planner's commands to the workers, and their events back."""

import statistics
import time
from collections import abc
from dataclasses import dataclass

from runtime.engine.host_delay import HostDelay
from runtime.engine.masking import masks_for
from runtime.engine.protocol import LONGEST_WAIT
from runtime.engine.scheduling.scheduler import Work
from runtime.engine.trace import Trace, rank_track
from runtime.executor.commands import CopiedKV, CopyKV, Draft, Drafted, Event, LoadInPlace, Ran, Run
from runtime.executor.processes.supervisor import Lost, Supervisor
from runtime.executor.ranks import RankExecutor
from runtime.pool.chunks import drafting_of, run_of
from runtime.pool.planner import Planner
from runtime.pool.state import DRAFT, TARGET, PoolBatch, Transfer, Worker
from runtime.pool.transfers import segments_of
from runtime.sequences.sequence import Sequence


@dataclass(eq=False)
class PoolEngine:
    planner: Planner
    supervisor: Supervisor
    executors: dict[Worker, RankExecutor]
    capacity: int
    description: str
    trace: Trace

    def __post_init__(self) -> None:
        self.stats = self.planner.stats
        self.waiting = self.planner.waiting
        self.kv_tokens = sum(self.executors[worker].loaded.kv_tokens for worker in self.planner.state.workers[TARGET])
        self.concurrency = self.planner.concurrency
        self._requests_changed = False
        self._host_delays = {worker: HostDelay() for worker in self.executors}

    @property
    def kv_usage(self) -> float:
        return statistics.fmean(worker.cache.usage for worker in self.planner.state.workers[TARGET])

    def add(self, sequence: Sequence) -> None:
        self.planner.add(sequence)
        self._requests_changed = True

    def remove(self, sequence: Sequence) -> None:
        self.planner.remove(sequence)
        self._requests_changed = True

    def step(self) -> list[Sequence]:
        """Events are turned into commands at once, so workers go on while the caller reads the tokens."""
        if self._requests_changed:
            self._issue_commands()
        is_behind = any(executor.has_events for executor in self.executors.values())
        self.supervisor.wait(0 if is_behind else LONGEST_WAIT)
        advanced = []
        for worker, executor in self.executors.items():
            # Two batches in a row may hold the same sequence, whose caller must read each round before the next.
            events = executor.events(one_run=True)
            if begun := executor.newly_started():
                ticket, started_at = begun
                for batch in worker.computing:
                    if batch.id == ticket:
                        self.planner.started(batch, started_at)
            for event in events:
                advanced += self._apply(worker, event)
        self._issue_commands()
        return advanced

    def _apply(self, worker: Worker, event: Event) -> list[Sequence]:
        if isinstance(event, Ran | Drafted):
            batch = next(each for each in worker.computing if each.id == event.ticket)
            return self._computed(batch, event)
        if isinstance(event, CopiedKV):
            self._copied(worker.transfers[event.ticket], event)
        elif isinstance(event, Lost):
            self.planner.failed(worker, time.monotonic())
        else:  # A replacement has loaded.
            worker.up = True
        return []

    def _copied(self, transfer: Transfer, copied: CopiedKV) -> None:
        worker = transfer.batch.worker
        name = "D2H" if transfer.to_host else "H2D"
        spec = self.planner.state.specs[worker.side]
        tokens = transfer.tokens
        if self.trace.recording:
            shards = self.executors[worker].spec.shards
            track = f"{rank_track(worker.name, shards)} {name}"
            self.trace.span(track, name, copied.started, copied.seconds, bytes=tokens * spec.token_bytes // shards)
            self.trace.spans_of_shards(worker.name, shards, (span._replace(name=name) for span in copied.spans))
        self._host_delays[worker].note(copied.started + copied.seconds)
        spec.costs.copy.observe(tokens, copied.seconds)
        self.stats.worker_restarts += copied.dma_restarts
        self.planner.copied(transfer)

    def _record(self, batch: PoolBatch, answer: Ran | Drafted) -> None:
        worker = batch.worker
        started, seconds, busy_seconds = answer.started, answer.seconds, answer.busy_seconds
        if self.trace.recording:
            shards = self.executors[worker].spec.shards
            track = rank_track(worker.name, shards)
            self.trace.span(track, "compute", started, seconds, requests=len(batch.items), tokens=batch.rows)
            spans = answer.spans if isinstance(answer, Ran) else ()
            self.trace.spans_of_shards(worker.name, shards, spans)
        inputs_at = max([request.inputs_at for request in batch.items])
        for request in batch.items:
            request.inputs_at = started + seconds
        if worker.side == TARGET:
            targets = len(self.planner.state.workers[TARGET])
            self.stats.busy_s += busy_seconds / targets
            self.stats.host_delay_s += self._host_delays[worker].of(started, seconds, busy_seconds, inputs_at) / targets

    def _computed(self, batch: PoolBatch, answer: Ran | Drafted) -> list[Sequence]:
        planner = self.planner
        self._record(batch, answer)
        planner.timed(batch, answer.seconds, time.monotonic())
        if isinstance(answer, Drafted):
            planner.drafted(batch, answer.drafts, time.monotonic())
            return []
        sampled = answer.sampled.by_chunk([item.chunk for item in batch.items.values()])
        return planner.verified(batch, sampled, time.monotonic())

    def _issue_commands(self) -> None:
        """Sends the planner's commands. Masks come last where they can, so that no worker waits for another's."""
        self._requests_changed = False
        awaiting_masks: dict[Worker, PoolBatch] = {}
        for command in self.planner.plan(time.monotonic()):
            if not isinstance(command, PoolBatch):
                copy = CopyKV(command.id, command.to_host, segments_of(self.planner.state, command))
                self.executors[command.batch.worker].submit(copy)
                continue
            if earlier := awaiting_masks.pop(command.worker, None):
                self._send_masks(earlier)
            run = self._command_for(command)
            self.executors[command.worker].submit(run)
            if isinstance(run, Run) and run.masked:
                awaiting_masks[command.worker] = command
        for batch in awaiting_masks.values():
            self._send_masks(batch)

    def _send_masks(self, batch: PoolBatch) -> None:
        work = (Work(request.sequence, request.sequence.epoch, item.chunk) for request, item in batch.items.items())
        self.executors[batch.worker].submit(masks_for(batch.id, work))

    def _command_for(self, batch: PoolBatch) -> Run | Draft:
        if batch.worker.side == DRAFT:
            return Draft(batch.id, drafting_of(self.planner.state, batch))
        return run_of(batch)

    def renew(self, changed: abc.Sequence[str]) -> None:
        while any(worker.batches or worker.transfers for worker in self.executors):
            self.step()  # Requests that have ended may still have work in flight.
        for worker in self.executors:
            worker.cache.forget_prefixes()
        for spec in self.planner.state.specs:
            spec.host.pool.forget_prefixes()
        if not changed:
            return
        for executor in self.executors.values():  # Draft workers load too, as a head has some of the target's weights.
            executor.begin_load_in_place(LoadInPlace(changed))
        for executor in self.executors.values():
            executor.wait_for_load_in_place()

    def close(self) -> None:
        self.supervisor.close()
        self.executors.clear()
