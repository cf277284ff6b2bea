"""The engine for draft and target pools: carries the planner's commands to the workers, and their events back."""

import itertools
import logging
import time
from dataclasses import asdict
from typing import Any

import torch

from runtime.engine.costs import CostCurve
from runtime.engine.drafters import draft_chunk
from runtime.engine.memory import GB, choose_devices, free_host_bytes, host_store_tokens
from runtime.engine.options import EngineOptions
from runtime.engine.sequence import Sequence
from runtime.engine.trace import Trace
from runtime.errors import EngineError
from runtime.model.chunk import draws_from_message
from runtime.model.config import ModelConfig
from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.extents import plan_copy
from runtime.paged_kv.host_store import HostStore
from runtime.pool.planner import Planner
from runtime.pool.policies import make_policy
from runtime.pool.processes import WorkerProcess
from runtime.pool.profile import PoolProfile, StageProfile, best_depth, default_bounds, default_draft_batch
from runtime.pool.state import DRAFT, STAGE_NAMES, TARGET, Batch, StageSpec, Transfer, Worker
from runtime.workers.channel import readable
from runtime.workers.copier import check_migration
from runtime.workers.launcher import share_of_cores

logger = logging.getLogger(__name__)
_LONGEST_WAIT = 0.02  # a step returns this often, so that its caller can add and abort requests


class PoolEngine:
    def __init__(self, options: EngineOptions, target: ModelConfig, draft: ModelConfig, trace: Trace) -> None:
        self._options, self._configs, self._trace = options, (draft, target), trace
        self._processes: dict[Worker, WorkerProcess] = {}
        self._copies: dict[int, Transfer] = {}
        self._tickets = itertools.count(1)
        policy = make_policy(options.pool_policy)
        layouts = [config.kv_layout(options.block_size) for config in self._configs]
        token_bytes = sum(layout.token_bytes for layout in layouts)
        most_needed = (
            10
            * options.max_num_seqs
            * max(options.draft_workers, options.target_workers)
            * (target.context + options.block_size)
        )
        tokens = (
            host_store_tokens(options.host_kv_gb, token_bytes)
            if options.host_kv_gb
            else min(min(free_host_bytes() // 4, 32 * GB) // token_bytes, most_needed)
        )
        self._stores = [HostStore(layout, tokens) for layout in layouts]
        try:
            workers = self._start_workers()
            loaded = self._hear_from(list(self._processes))
            self.profile = self._measure(workers)
        except BaseException:
            self.close()
            raise
        residency = options.pool_residency == "on"
        for worker, process in self._processes.items():
            process.settings["blocks"] = blocks = loaded[worker][1]  # a replacement has the same
            worker.pool = BlockPool(blocks, options.block_size, options.enable_prefix_caching and residency)
        self.planner = Planner(
            self._specs(), workers, policy, options.max_num_batched_tokens, options.max_depth, residency
        )
        self.stats, self.concurrency = self.planner.stats, self.planner.concurrency
        self.capacity = options.block_size * min(
            self._stores[TARGET].num_blocks, *(worker.pool.num_blocks for worker in workers[TARGET])
        )
        _, _, kernels, placement = loaded[workers[TARGET][0]]
        self.description = (
            f"{options.draft_workers} draft and {options.target_workers} target workers ({options.pool_policy}) "
            f"with {kernels} kernels, "
            f"depth {options.num_speculative_tokens}, host KV for {tokens} tokens copied by a {placement}"
        )

    def _start_workers(self) -> list[list[Worker]]:
        options, counts = self._options, (self._options.draft_workers, self._options.target_workers)
        places = [(stage, index) for stage in (DRAFT, TARGET) for index in range(counts[stage])]
        colocated = options.pool_policy == "colocated"
        at_once = counts[TARGET] if colocated else len(places)
        pairs = colocated and options.device.count(",") + 1 != len(places)
        devices = choose_devices(options.device, at_once) * 2 if pairs else choose_devices(options.device, len(places))
        workers: list[list[Worker]] = [[], []]
        for (stage, index), device in zip(places, devices, strict=True):
            check_migration(device)
            config, store = self._configs[stage], self._stores[stage]
            settings = {
                "options": asdict(options),
                "config": asdict(config),
                "label": f"the {STAGE_NAMES[stage]} {config.name}",
                "device": str(device),
                "neighbours": [
                    self._configs[place[0]].weight_bytes
                    for place, other in zip(places, devices, strict=True)
                    if other == device and place != (stage, index)
                ],
                "blocks": None,
                "host": (store.num_blocks * store.block_size, store.memory.fd),
                "draw_below": self._configs[TARGET].vocab_size,
                "max_batch": options.max_num_seqs
                if stage == TARGET
                else options.draft_max_num_seqs or 4 * options.max_num_seqs,
            }
            worker = Worker(stage, index, BlockPool(0, options.block_size))
            workers[stage].append(worker)
            self._processes[worker] = WorkerProcess(
                worker.name, settings, store.memory.fd, share_of_cores(torch.get_num_threads(), at_once)
            )
        for drafting, verifying in zip(*workers, strict=True) if colocated else ():
            drafting.shares_device_with, verifying.shares_device_with = verifying, drafting
        return workers

    def _hear_from(self, workers: list[Worker]) -> dict[Worker, list[Any]]:
        """One start-up message from each. Any worker's failure at this point is an error."""
        messages: dict[Worker, list[Any]] = {}
        while len(messages) < len(workers):
            ready = readable((process.child.channel for process in self._processes.values()), 1)
            for worker, process in self._processes.items():
                for message in process.read_channel() if process.child.channel.fileno() in ready else ():
                    messages[worker] = message
                process.check_progress(None)
        return messages

    def _measure(self, workers: list[list[Worker]]) -> PoolProfile:
        firsts = [pool[0] for pool in workers]
        for worker, process in self._processes.items():
            process.tell("measure" if worker in firsts else "serve")
        measured = self._hear_from(firsts)
        stages = [
            StageProfile(measured[worker][1], measured[worker][2], store.layout.token_bytes)
            for worker, store in zip(firsts, self._stores, strict=True)
        ]
        device = self._processes[firsts[TARGET]].settings["device"]
        return PoolProfile(
            f"{self._configs[DRAFT].name} drafting for {self._configs[TARGET].name} on {device}", *stages
        )

    def _specs(self) -> list[StageSpec]:
        options, costs = self._options, [CostCurve(stage.forward) for stage in self.profile.stages]
        batches = (
            options.draft_max_num_seqs or default_draft_batch(costs[DRAFT], options.max_num_seqs),
            options.max_num_seqs,
        )
        intervals, slack = default_bounds(costs, batches, min(options.max_depth, 4))
        if options.service_interval_ms is not None:
            intervals = [options.service_interval_ms / 1e3] * 2
        if options.batch_slack_ms is not None:
            slack = options.batch_slack_ms / 1e3
        specs = []
        for stage, measured in enumerate(self.profile.stages):
            held = (
                min(process.settings["blocks"] for worker, process in self._processes.items() if worker.stage == stage)
                * options.block_size
            )
            context = min(self._configs[stage].context, held)
            specs.append(
                StageSpec(
                    costs[stage],
                    CostCurve(measured.copy),
                    measured.token_bytes,
                    context,
                    self._stores[stage],
                    batches[stage],
                    intervals[stage],
                    slack,
                )
            )
        return specs

    def add(self, sequence: Sequence) -> None:
        self.planner.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.planner.remove(sequence)

    def step(self) -> list[Sequence]:
        """Events are turned into commands at once, so workers go on while the caller reads the tokens."""
        self._issue_commands()
        sources = [
            source for process in self._processes.values() for source in (process.mailbox, process.child.channel)
        ]
        ready, advanced = readable(sources, _LONGEST_WAIT), []
        for worker, process in self._processes.items():
            try:
                advanced += self._read_events(worker, process)
                if process.child.channel.fileno() in ready and process.read_channel():
                    process.tell("serve")
                    worker.up = True
                if worker.up and not (worker.computing or worker.transfers):
                    process.heard()
                process.check_progress(
                    sum(batch.predicted_seconds for batch in worker.computing) if worker.up else None
                )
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
        for command in self.planner.plan(time.monotonic()):
            self._run(command) if isinstance(command, Batch) else self._copy(command)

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
        vocab = self._configs[DRAFT].vocab_size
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
