"""The engine for draft and target pools: carries the planner's commands to the workers, and their events back."""

import itertools
import logging
import time

from runtime.engine.drafters import draft_chunk
from runtime.engine.options import EngineOptions
from runtime.engine.sequence import Sequence
from runtime.engine.trace import Trace
from runtime.errors import EngineError
from runtime.model.chunk import draws_from_message
from runtime.paged_kv.extents import plan_copy
from runtime.pool.planner import Planner
from runtime.pool.processes import WorkerProcess
from runtime.pool.profile import PoolProfile, best_depth
from runtime.pool.state import TARGET, Batch, Transfer, Worker
from runtime.workers.channel import readable

logger = logging.getLogger(__name__)
_LONGEST_WAIT = 0.02  # a step returns this often, so that its caller can add and abort requests


class PoolEngine:
    def __init__(
        self,
        options: EngineOptions,
        planner: Planner,
        processes: dict[Worker, WorkerProcess],
        profile: PoolProfile,
        draft_vocab: int,
        capacity: int,
        description: str,
        trace: Trace,
    ) -> None:
        self.planner, self.profile, self.capacity, self.description = planner, profile, capacity, description
        self.stats, self.concurrency = planner.stats, planner.concurrency
        self._options, self._processes, self._draft_vocab, self._trace = options, processes, draft_vocab, trace
        self._copies: dict[int, Transfer] = {}
        self._tickets = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        self.planner.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.planner.remove(sequence)

    def step(self) -> list[Sequence]:
        """Events are turned into commands at once, so workers go on while the caller reads the tokens."""
        self._issue_commands()
        processes, advanced = self._processes, []
        ready = readable(
            (end for each in processes.values() for end in (each.mailbox, each.child.channel)), _LONGEST_WAIT
        )
        for worker, process in processes.items():
            advanced += self._read_events(worker, process)
            try:
                if process.child.channel.fileno() in ready and process.child.messages():  # a replacement has loaded
                    process.child.send("serve")
                    worker.up = True
                if worker.computing or worker.transfers:
                    process.check_progress(sum(batch.predicted_seconds for batch in worker.computing))
                elif not worker.up:
                    process.check_progress(None)
            except (EngineError, ValueError) as error:
                self._replace(worker, process, str(error))
        self._issue_commands()
        return advanced

    def _replace(self, worker: Worker, process: WorkerProcess, cause: str) -> None:
        process.replace(cause)  # the old process is dead before its requests' host space can be reused
        logger.warning("warning: %s; starting another", cause)
        self._copies = {
            ticket: transfer for ticket, transfer in self._copies.items() if transfer.batch.worker is not worker
        }
        self.planner.failed(worker, time.monotonic())

    def _read_events(self, worker: Worker, process: WorkerProcess) -> list[Sequence]:
        planner, spec, advanced = self.planner, self.planner.specs[worker.stage], []
        if begun := process.newly_started():
            for batch in (batch for batch in worker.computing if batch.id == begun[0]):
                planner.started(batch, begun[1])
        for kind, number, *results, started, seconds in process.mailbox.receive():
            process.heard()
            if kind == "copied":
                transfer = self._copies.pop(number)
                name = "D2H" if transfer.to_host else "H2D"
                self._trace.span(
                    f"{worker.name} {name}", name, started, seconds, bytes=transfer.tokens * spec.token_bytes
                )
                spec.copy_cost.observe(transfer.tokens, seconds)
                planner.copied(transfer)
                continue
            batch = next(batch for batch in worker.computing if batch.id == number)
            self._trace.span(worker.name, "compute", started, seconds, requests=len(batch.items), tokens=batch.rows)
            size = len(batch.items) if any(item.depth > 1 for item in batch.items.values()) else batch.rows
            spec.forward_cost.observe(size, spec.forward_cost(size) * seconds / batch.predicted_seconds)
            advanced += planner.computed(batch, [draws_from_message(draws) for draws in results[0]], time.monotonic())
            if self._options.num_speculative_tokens == "auto" and planner.requests:
                counts = [len(pool) for pool in planner.workers]
                planner.depth = best_depth(
                    planner.specs, counts, len(planner.requests), planner.acceptance.rate, planner.max_depth
                )
        return advanced

    def _issue_commands(self) -> None:
        for worker, process in self._processes.items():
            if worker.up and not (worker.computing or worker.transfers):
                process.heard()  # its silence counts only from when it has work
        for command in self.planner.plan(time.monotonic()):
            if isinstance(command, Batch):
                self._run(command)
            else:
                self._copy(command)

    def _run(self, batch: Batch) -> None:
        items, mailbox = batch.items.values(), self._processes[batch.worker].mailbox
        if batch.worker.stage == TARGET:
            mailbox.send(
                "run",
                batch.id,
                [item.request.sequence.chunk(item.start, item.end, item.table.blocks) for item in items],
                None,
            )
            return
        vocab = self._draft_vocab
        chunks = [draft_chunk(item.request.sequence, item.start, item.end, item.table.blocks, vocab) for item in items]
        mailbox.send("run", batch.id, chunks, [item.depth for item in items])

    def _copy(self, transfer: Transfer) -> None:
        worker, ticket, plan = transfer.batch.worker, next(self._tickets), []
        for item, start, end in transfer.ranges:
            plan += plan_copy(
                item.request.extents[worker.stage], item.table.blocks, start, end, self._options.block_size
            )
        self._copies[ticket] = transfer
        self._processes[worker].mailbox.send("copy", ticket, transfer.to_host, plan)

    def close(self) -> None:
        for process in self._processes.values():
            process.child.close()
        self._processes.clear()
