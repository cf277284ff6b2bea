"""Starts a pool's host stores and workers, measures them, and sets up the planner from what it finds."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from runtime.engine.costs import CostCurve
from runtime.engine.memory import GB, choose_devices, free_host_bytes, host_store_tokens
from runtime.engine.options import EngineOptions
from runtime.engine.trace import Trace
from runtime.kernels.cores import thread_limit
from runtime.model.config import ModelConfig
from runtime.paged_kv.block_pool import BlockPool
from runtime.paged_kv.host_store import HostStore
from runtime.pool.engine import PoolEngine
from runtime.pool.planner import Planner
from runtime.pool.policies import make_policy
from runtime.pool.processes import WorkerProcess
from runtime.pool.profile import MOST_DRAFT_BATCH_RATIO, PoolProfile, StageProfile, default_bounds, default_draft_batch
from runtime.pool.state import DRAFT, STAGE_NAMES, TARGET, StageSpec, Worker, share_devices
from runtime.workers.channel import readable
from runtime.workers.copier import check_migration
from runtime.workers.launcher import share_of_cores

Processes = dict[Worker, WorkerProcess]
_MOST_DEFAULT_HOST_BYTES = 32 * GB
_TYPICAL_TOKENS = 1024


def _batch_limits(options: EngineOptions) -> tuple[int, int]:
    """By stage, before the profile is known."""
    return options.draft_max_num_seqs or MOST_DRAFT_BATCH_RATIO * options.max_num_seqs, options.max_num_seqs


def _host_stores(options: EngineOptions, configs: list[ModelConfig]) -> list[HostStore]:
    layouts = [config.kv_layout(options.block_size) for config in configs]
    token_bytes = sum(layout.token_bytes for layout in layouts)
    if options.host_kv_gb:
        tokens = host_store_tokens(options.host_kv_gb, token_bytes)
    else:
        drafting, verifying = _batch_limits(options)
        in_banks = 2 * (options.draft_workers * drafting + options.target_workers * verifying)
        affordable = min(free_host_bytes() // 4, _MOST_DEFAULT_HOST_BYTES) // token_bytes
        tokens = min(affordable, in_banks * (configs[TARGET].context + options.block_size))
    return [HostStore(layout, tokens) for layout in layouts]


def _spawn(
    options: EngineOptions, configs: list[ModelConfig], stores: list[HostStore], workers: list[Worker], stack: ExitStack
) -> Processes:
    at_once = options.target_workers if options.pool_policy == "colocated" else len(workers)
    if options.device.count(",") + 1 == len(workers):
        devices = choose_devices(options.device, len(workers))
    else:
        devices = choose_devices(options.device, at_once) * (len(workers) // at_once)
    places, env = dict(zip(workers, devices, strict=True)), share_of_cores(thread_limit(), at_once)
    processes = {}
    for worker, device in places.items():
        check_migration(device)
        config, store = configs[worker.stage], stores[worker.stage]
        neighbours = [other for other in workers if other is not worker and places[other] == device]
        settings = {
            "options": asdict(options),
            "config": asdict(config),
            "label": f"the {STAGE_NAMES[worker.stage]} {config.name}",
            "device": str(device),
            "neighbours": [configs[other.stage].weight_bytes for other in neighbours],
            "blocks": None,
            "host": (store.num_blocks * store.block_size, store.memory.fd),
            "draw_below": configs[TARGET].vocab_size,
            "max_batch": _batch_limits(options)[worker.stage],
        }
        processes[worker] = WorkerProcess(worker.name, settings, store.memory.fd, env)
        stack.callback(processes[worker].child.close)
    return processes


def _hear_from(processes: Processes, count: int) -> dict[Worker, list[Any]]:
    """A start-up message from `count` workers. Any worker's failure at this point is an error."""
    messages: dict[Worker, list[Any]] = {}
    while len(messages) < count:
        ready = readable((process.child.channel for process in processes.values()), 1)
        for worker, process in processes.items():
            if process.child.channel.fileno() in ready:
                for message in process.child.messages():
                    messages[worker] = message
            process.check_progress(None)
    return messages


def _measure(processes: Processes, stores: list[HostStore]) -> list[StageProfile]:
    for worker, process in processes.items():
        process.child.send("serve" if worker.index else "measure")
    curves = {worker.stage: message[1:] for worker, message in _hear_from(processes, 2).items()}
    return [
        StageProfile(curves[stage][0], curves[stage][1], stores[stage].layout.token_bytes) for stage in (DRAFT, TARGET)
    ]


def _specs(
    options: EngineOptions, profile: PoolProfile, stores: list[HostStore], contexts: list[int]
) -> list[StageSpec]:
    costs = [CostCurve(stage.forward) for stage in profile.stages]
    draft_batch = options.draft_max_num_seqs or default_draft_batch(costs[DRAFT], options.max_num_seqs)
    batches = draft_batch, options.max_num_seqs
    intervals, slack = default_bounds(costs, batches, min(options.max_depth, 4))
    if options.service_interval_ms is not None:
        intervals = [options.service_interval_ms / 1e3] * 2
    if options.batch_slack_ms is not None:
        slack = options.batch_slack_ms / 1e3
    by_stage = zip(costs, profile.stages, contexts, stores, batches, intervals, strict=True)
    return [
        StageSpec(cost, CostCurve(measured.copy), measured.token_bytes, context, store, batch, interval, slack)
        for cost, measured, context, store, batch, interval in by_stage
    ]


def start_pool(options: EngineOptions, target: ModelConfig, draft: ModelConfig, trace: Trace) -> PoolEngine:
    policy, configs, size = make_policy(options.pool_policy), [draft, target], options.block_size
    stores, residency = _host_stores(options, configs), options.pool_residency == "on"
    counts = enumerate((options.draft_workers, options.target_workers))
    pools = [[Worker(stage, index, BlockPool(0, size)) for index in range(count)] for stage, count in counts]
    if options.pool_policy == "colocated":
        share_devices(pools)
    with ExitStack() as on_failure:
        processes = _spawn(options, configs, stores, [*pools[DRAFT], *pools[TARGET]], on_failure)
        loaded = _hear_from(processes, len(processes))
        device = processes[pools[TARGET][0]].settings["device"]
        profile = PoolProfile(f"{draft.name} drafting for {target.name} on {device}", *_measure(processes, stores))
        on_failure.pop_all()
    for worker, process in processes.items():
        process.settings["blocks"] = blocks = loaded[worker][1]  # a replacement has the same
        worker.pool = BlockPool(blocks, size, options.enable_prefix_caching and residency)
    held = [size * min(worker.pool.num_blocks for worker in pool) for pool in pools]
    specs = _specs(options, profile, stores, [min(configs[stage].context, held[stage]) for stage in (DRAFT, TARGET)])
    planner = Planner(specs, pools, policy, options.max_num_batched_tokens, options.max_depth, residency)

    _, _, kernels, placement = loaded[pools[TARGET][0]]
    host_tokens = size * stores[TARGET].num_blocks
    description = (
        f"{options.draft_workers} draft and {options.target_workers} target workers ({options.pool_policy}) "
        f"with {kernels} kernels, depth {options.num_speculative_tokens}, "
        f"host KV for {host_tokens} tokens copied by a {placement}"
    )
    if (admitted := host_tokens // min(target.context, _TYPICAL_TOKENS)) < planner.concurrency:
        description += (
            f" (room for {admitted} requests of {min(target.context, _TYPICAL_TOKENS)} tokens, where the workers "
            f"could take {planner.concurrency}; host_kv_gb raises it)"
        )
    capacity = min(held[TARGET], host_tokens)
    return PoolEngine(options, planner, processes, profile, draft.vocab_size, capacity, description, trace)
