"""Starts a pool's host stores and workers, measures them, and sets up the planner from what it finds."""

from dataclasses import replace
from typing import NamedTuple

from runtime.costs import CostModel
from runtime.engine.config.draft import describe_draft
from runtime.engine.measuring import measure_copies, measure_keys, measure_rows
from runtime.engine.startup import ReplicaConfig
from runtime.executor.memory import host_store_tokens
from runtime.executor.processes.child import share_of_cores
from runtime.executor.processes.supervisor import Supervisor, raise_if_lost
from runtime.executor.ranks import RankExecutor
from runtime.executor.spec import Limits, PoolTarget, RankPlacement
from runtime.kernels.cores import thread_limit
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.host_store import HostStore
from runtime.paged_kv.manager import KVCacheManager
from runtime.pool.admission import default_host_bytes
from runtime.pool.engine import PoolEngine
from runtime.pool.planner import Planner
from runtime.pool.policies import make_policy
from runtime.pool.state import BANKS, DRAFT, TARGET, PoolState, SideSpec, Worker, share_devices
from runtime.pool.tuning import MOST_DRAFT_BATCH_RATIO, Tuner, default_bounds, default_draft_batch
from runtime.speculation.guesses import MOST_BRANCHES

_TYPICAL_TOKENS = 1024  # The start-up line counts requests of this length.


class _Stores(NamedTuple):
    """One side's host stores."""

    config: ModelConfig
    tokens: int  # the tokens that it could keep in every layer
    by_shard: list[HostStore]  # Each store holds one shard's heads, and all are addressed alike.
    host: Extents  # the one allocator of all the shards' stores

    @classmethod
    def with_room(cls, config: ModelConfig, layout: CacheLayout, shards: int, tokens: int) -> "_Stores":
        tokens = layout.groups.host_tokens(tokens)
        stores = [HostStore(layout.block, tokens * layout.groups.kv_groups) for _ in range(shards)]
        return cls(config, tokens, stores, Extents(layout.groups.num_blocks(tokens), layout.groups, config.lead))

    @property
    def token_bytes(self) -> int:
        return sum(store.layout.token_bytes for store in self.by_shard)

    @property
    def shard_bytes(self) -> int:
        return self.config.weight_bytes // len(self.by_shard)


def _draft_ahead(replica: ReplicaConfig) -> str:
    """The `draft_ahead` in effect. `auto` is off in the paper's own set-ups, under a user's policy, and for a head."""
    options = replica.options
    is_usual = options.pool_policy == "pooled" and options.pool_residency == "on" and not replica.head
    return "off" if options.draft_ahead == "auto" and not is_usual else options.draft_ahead


def _batch_limits(replica: ReplicaConfig) -> tuple[int, int]:
    """Each side's greatest batch, before its costs are known."""
    of_target = replica.limits.max_num_seqs
    return replica.options.draft_max_num_seqs or MOST_DRAFT_BATCH_RATIO * of_target, of_target


def _most_requests(replica: ReplicaConfig) -> int:
    """The most requests that the pool can have at once."""
    drafting, verifying = _batch_limits(replica)
    return BANKS * (replica.options.draft_workers * drafting + replica.options.target_workers * verifying)


def _host_stores(replica: ReplicaConfig, draft: ModelConfig) -> list[_Stores]:
    options = replica.options
    free_bytes = replica.site.host_bytes
    size = options.block_size
    shards = options.tensor_parallel_size
    layouts = CacheLayout(draft, size), replica.cache
    token_bytes = layouts[DRAFT].token_bytes + shards * layouts[TARGET].token_bytes
    if options.host_kv_gb:
        tokens = host_store_tokens(options.host_kv_gb, token_bytes, free_bytes)
    else:
        affordable = default_host_bytes(free_bytes) // token_bytes
        longest_request = max(layout.groups.host_tokens(replica.config.context + size) for layout in layouts)
        tokens = min(affordable, _most_requests(replica) * longest_request)
    return [
        _Stores.with_room(draft, layouts[DRAFT], 1, tokens),
        _Stores.with_room(replica.config, layouts[TARGET], shards, tokens),
    ]


def _devices_by_worker(replica: ReplicaConfig, pools: list[list[Worker]]) -> dict[Worker, list[str]]:
    """The draft workers take the replica's first devices. If none are left for them, each shares its target's first."""
    devices = list(replica.site.devices)
    shards = replica.options.tensor_parallel_size
    of_targets = devices[-shards * len(pools[TARGET]) :]
    of_drafts = devices[: -len(of_targets)] or of_targets[::shards]
    by_worker = {worker: [of_drafts[worker.index]] for worker in pools[DRAFT]}
    for worker in pools[TARGET]:
        first = worker.index * shards
        by_worker[worker] = of_targets[first : first + shards]
    return by_worker


def _start_workers(
    replica: ReplicaConfig, host_stores: list[_Stores], pools: list[list[Worker]], supervisor: Supervisor
) -> dict[Worker, RankExecutor]:
    options = replica.options
    devices = _devices_by_worker(replica, pools)
    ranks_at_once = options.target_workers * options.ranks
    if options.pool_policy != "colocated":  # A co-located draft worker never computes beside its target.
        ranks_at_once += options.draft_workers
    executors = {}
    for worker, own_devices in devices.items():
        stores = host_stores[worker.side]
        placements = []
        for shard, device in enumerate(own_devices):
            others = (other for other in devices if other is not worker for each in devices[other] if each == device)
            other_bytes = tuple(host_stores[other.side].shard_bytes for other in others)
            placements.append(RankPlacement(device, shard, other_bytes))
        spec = replica.spec(host_tokens=stores.tokens, resident_seqs=_most_requests(replica))
        if worker.side == DRAFT:
            branches = 0 if _draft_ahead(replica) == "off" else MOST_BRANCHES
            limits = replace(spec.limits, max_num_seqs=max(_batch_limits(replica)[DRAFT], branches))
            spec = replace(spec, model=stores.config, stage_layers=[stores.config.layers], shards=1, limits=limits)
            of_targets = host_stores[TARGET]
            spec = replace(spec, head=None, drafts_for=PoolTarget(replica.config, options.ranks, of_targets.tokens))
            if replica.head:
                placements = [each._replace(target_host_fd=of_targets.by_shard[0].memory.fd) for each in placements]
        env = share_of_cores(thread_limit(), ranks_at_once)
        memories = [store.memory for store in stores.by_shard]
        executors[worker] = RankExecutor(
            spec, placements, supervisor, env, f"worker {worker.name}", host_memories=memories
        )
    for executor in executors.values():
        executor.wait_until_loaded()
    return executors


def _measure(limits: Limits, executor: RankExecutor, stores: _Stores) -> CostModel:
    by_rows = measure_rows(executor, limits.max_num_batched_tokens)
    copy = measure_copies(executor, stores.host, stores.token_bytes, beside=True)
    key_seconds = measure_keys(executor, min(stores.config.context, executor.loaded.kv_tokens))
    return CostModel(by_rows, key_seconds, copy, stores.config.draft_block)


def _specs(
    replica: ReplicaConfig, costs: list[CostModel], stores: list[_Stores], contexts: list[int]
) -> list[SideSpec]:
    options = replica.options
    target_batch = replica.limits.max_num_seqs
    batches = options.draft_max_num_seqs or default_draft_batch(costs[DRAFT], target_batch), target_batch
    intervals, slacks = default_bounds(costs, batches, min(replica.max_depth, 4))
    millisecond = (replica.emulation.slowdown if replica.emulation else 1) / 1e3
    if options.service_interval_ms is not None:
        intervals = [options.service_interval_ms * millisecond] * 2
    if options.batch_slack_ms is not None:
        slacks = [options.batch_slack_ms * millisecond] * 2
    return [
        SideSpec(
            costs=costs[side],
            token_bytes=stores[side].token_bytes,
            context=contexts[side],
            host=stores[side].host,
            max_batch=batches[side],
            service_interval=intervals[side],
            slack=slacks[side],
            vocab_size=stores[side].config.vocab_size,
            lead=stores[side].config.lead,
            keeps_prefixes=options.enable_prefix_caching and options.host_kv_gb is not None,
        )
        for side in (DRAFT, TARGET)
    ]


def _describe(replica: ReplicaConfig, target: RankExecutor, host_tokens: int, concurrency: int) -> str:
    options = replica.options
    typical = min(replica.config.context, _TYPICAL_TOKENS)
    assert replica.draft is not None
    sharded = f" of {options.ranks} shards" if options.ranks > 1 else ""
    description = (
        f"{options.draft_workers} draft and {options.target_workers} target workers{sharded} ({options.pool_policy}), "
        f"the first target on {target.loaded.description}, "
        f"drafts from {describe_draft(replica.draft)} at depth {options.num_speculative_tokens}, "
        f"drafting ahead {_draft_ahead(replica)}, "
        f"host KV for {host_tokens} tokens copied by a {target.loaded.dma_placement}"
    )
    if host_tokens // typical < concurrency:
        description += (
            f" (room for {host_tokens // typical} requests of {typical} tokens, where the workers "
            f"could take {concurrency}; host_kv_gb raises it)"
        )
    return description


def start_pool(replica: ReplicaConfig) -> PoolEngine:
    options = replica.options
    draft = replica.draft
    assert draft is not None
    policy = make_policy(options.pool_policy)
    residency = options.pool_residency == "on"
    host_stores = _host_stores(replica, draft)
    supervisor = Supervisor()
    counts = enumerate((options.draft_workers, options.target_workers))
    empty = KVCacheManager(0, replica.cache.groups)  # This cache stands in until the workers know how much fits.
    pools = [[Worker(side, index, empty) for index in range(count)] for side, count in counts]
    if options.pool_policy == "colocated":
        share_devices(pools)
    try:
        executors = _start_workers(replica, host_stores, pools, supervisor)
        costs = [
            _measure(replica.limits, executors[pool[0]], stores)
            for pool, stores in zip(pools, host_stores, strict=True)
        ]
        events = (event for executor in executors.values() for event in executor.events())
        raise_if_lost(events)
    except BaseException:
        supervisor.close()
        raise
    for worker, executor in executors.items():
        stores = host_stores[worker.side]
        groups = stores.host.groups
        prefix_caching = options.enable_prefix_caching and residency
        num_blocks = groups.num_blocks(executor.loaded.kv_tokens)
        worker.cache = KVCacheManager(num_blocks, groups, prefix_caching, stores.config.lead)
    held = [min(worker.cache.capacity for worker in pool) for pool in pools]
    contexts = [
        min(stores.config.context, stores.host.capacity, tokens)
        for stores, tokens in zip(host_stores, held, strict=True)
    ]
    specs = _specs(replica, costs, host_stores, contexts)
    state = PoolState(specs, pools, replica.limits.max_num_batched_tokens, replica.max_depth, residency)
    tunes_depth = options.num_speculative_tokens == "auto"
    draft_ahead = _draft_ahead(replica)
    tuner = Tuner(state, tunes_depth, draft_ahead) if tunes_depth or draft_ahead != "off" else None
    planner = Planner(state, policy, tuner)
    host = host_stores[TARGET].host
    host_tokens = min(host.capacity, host_stores[TARGET].tokens)
    description = _describe(replica, executors[pools[TARGET][0]], host_tokens, planner.concurrency)
    capacity = min(held[TARGET], host.capacity)
    return PoolEngine(planner, supervisor, executors, capacity, description, replica.trace)
