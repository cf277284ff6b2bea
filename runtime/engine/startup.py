"""Assembles an engine's parts from the options: its executor, scheduler and speculator."""

import functools
from dataclasses import dataclass
from typing import Any

from runtime.costs import CostModel
from runtime.engine.config.draft import describe_draft, max_depth_of
from runtime.engine.config.emulation import emulation_of
from runtime.engine.config.groups import MAX_DEPTH
from runtime.engine.config.limits import limits_of
from runtime.engine.config.options import EngineOptions
from runtime.engine.measuring import measure_copies, measure_rows
from runtime.engine.protocol import EngineStats
from runtime.engine.recorder import RunRecorder, Tap
from runtime.engine.scheduling.lookahead import Lookahead
from runtime.engine.scheduling.scheduler import Scheduler
from runtime.engine.scheduling.swapping import SwappingScheduler
from runtime.engine.step_engine import StepEngine
from runtime.engine.trace import Trace
from runtime.executor.commands import Draft, Drafted, Executor
from runtime.executor.devices import ReplicaPlacement
from runtime.executor.in_process import InProcessExecutor
from runtime.executor.memory import host_store_tokens
from runtime.executor.processes.child import share_of_cores
from runtime.executor.processes.supervisor import Supervisor
from runtime.executor.ranks import RankExecutor
from runtime.executor.spec import Emulation, ExecutorSpec, Limits, RankPlacement
from runtime.kernels.cores import thread_limit
from runtime.model.chunk import Drafting
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.model.sharding import shard_config, undivided
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.manager import CacheGroups, KVCacheManager
from runtime.paged_kv.offloading import OffloadingCache
from runtime.speculation.depth import DepthController
from runtime.speculation.proposers import HOST_PROPOSERS, DrafterShape, HeadProposer, ModelProposer
from runtime.speculation.speculator import Speculator


def check_shards(config: ModelConfig, shards: int) -> None:
    if what := undivided(config, shards):
        raise ValueError(f"tensor_parallel_size {shards} does not divide {what}")


@dataclass(frozen=True)
class ReplicaConfig:
    """All that one replica's engine is built from."""

    options: EngineOptions
    config: ModelConfig
    draft: ModelConfig | None
    site: ReplicaPlacement
    trace: Trace
    tap: Tap | None = None

    @functools.cached_property
    def limits(self) -> Limits:
        return limits_of(self.options, self.config, self.draft, self.site)

    @property
    def max_depth(self) -> int:
        return max_depth_of(self.options, self.draft)

    @property
    def head(self) -> ModelConfig | None:
        return self.draft if self.draft and self.draft.features else None

    @functools.cached_property
    def emulation(self) -> Emulation | None:
        return emulation_of(self.options)

    @functools.cached_property
    def cache(self) -> CacheLayout:
        """The layout of one shard's cache, with the layers of all stages."""
        shard = shard_config(self.config, self.options.tensor_parallel_size)
        return CacheLayout(shard, self.options.block_size, feature_bytes=self.draft.feature_bytes if self.draft else 0)

    @property
    def token_bytes(self) -> int:
        """The size of one token in a block, over all ranks."""
        return self.options.tensor_parallel_size * self.cache.block.token_bytes

    def spec(self, **fields: Any) -> ExecutorSpec:
        """The spec of an executor with the whole model on one stage, unless `fields` say otherwise."""
        options = self.options
        usual: dict[str, Any] = {
            "model": self.config,
            "limits": self.limits,
            "stage_layers": [self.config.layers],
            "shards": options.tensor_parallel_size,
            "load_format": options.load_format,
            "enforce_eager": options.enforce_eager,
            "batch_invariant": options.batch_invariant,
            "max_depth": self.max_depth,
            "head": self.head,
            "dma_placement": options.dma_placement,
            "emulation": self.emulation,
            "traced": self.trace.recording,
            "tapped_layer": self.tap.layer if self.tap else None,
        }
        return ExecutorSpec(**usual | fields)


def _start_executor(spec: ExecutorSpec, site: ReplicaPlacement) -> Executor:
    if spec.ranks == 1:
        return InProcessExecutor(spec, site.devices[0])
    supervisor = Supervisor()
    placements = [RankPlacement(device, rank) for rank, device in enumerate(site.devices)]
    try:
        env = share_of_cores(thread_limit(), spec.ranks)
        executor = RankExecutor(spec, placements, supervisor, env, torchrun_ranks=site.torchrun_ranks)
        executor.wait_until_loaded()
    except BaseException:
        supervisor.close()
        raise
    return executor


class EngineBuilder:
    """Starts an executor, and builds the scheduler for it. A failure within the `with` block closes the executor."""

    def __init__(self, replica: ReplicaConfig, **spec_fields: Any) -> None:
        self._replica = replica
        self._options = replica.options
        self._limits = replica.limits
        self._host_tokens = 0
        if gigabytes := self._options.host_kv_gb:
            groups = replica.cache.groups
            tokens = host_store_tokens(gigabytes, groups.kv_groups * replica.token_bytes, replica.site.host_bytes)
            self._host_tokens = groups.host_tokens(tokens)
        spec = replica.spec(draft=replica.draft, host_tokens=self._host_tokens, **spec_fields)
        self.executor = _start_executor(spec, replica.site)
        self._stats = EngineStats()
        self.recorder = RunRecorder(
            self._stats, replica.trace, spec.stages, spec.shards, replica.token_bytes, replica.tap
        )

    def __enter__(self) -> "EngineBuilder":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.executor.close()

    @functools.cached_property
    def costs(self) -> CostModel:
        """The target's costs, which are measured only if some part needs them."""
        return CostModel(measure_rows(self.executor, self._limits.max_num_batched_tokens))

    def _cache(self, groups: CacheGroups, lead: int = 0) -> KVCacheManager:
        num_blocks = groups.num_blocks(self.executor.loaded.kv_tokens)
        return KVCacheManager(num_blocks, groups, self._options.enable_prefix_caching, lead)

    def scheduler(self, looks_ahead: bool) -> Scheduler:
        lookahead = Lookahead(self.executor.stages, self.costs) if looks_ahead else None
        shared_arguments = self._limits.max_num_seqs, self._limits.max_num_batched_tokens, self._stats, lookahead
        if not self._host_tokens:
            cache = self._cache(self._replica.cache.groups)
            return Scheduler(cache, *shared_arguments, self._speculator(cache))
        offloading = self._offloading_cache()
        speculator = self._speculator(offloading)
        return SwappingScheduler(offloading, *shared_arguments, speculator, token_bytes=self._replica.token_bytes)

    def _offloading_cache(self) -> OffloadingCache:
        groups = self._replica.cache.groups
        host = Extents(groups.num_blocks(self._host_tokens), groups)
        self.costs.copy = measure_copies(self.executor, host, self._replica.token_bytes, beside=False)
        num_blocks = groups.num_blocks(self.executor.loaded.kv_tokens)
        return OffloadingCache(num_blocks, host, self.costs, self._options.enable_prefix_caching)

    def _run_drafter(self, drafting: Drafting) -> Drafted | None:
        if drafted := self.executor.draft(Draft(0, drafting)):
            self.recorder.drafted(drafted)
        return drafted

    def _proposer(self, draft: ModelConfig, target_cache: KVCacheManager) -> ModelProposer:
        cache = self._cache(CacheLayout(draft, self._options.block_size).groups, draft.lead)
        shape = DrafterShape(draft.context, draft.vocab_size, draft.lead, draft.draft_block)
        max_tokens = self._limits.max_num_batched_tokens
        usual_reading = draft.usual_reading(self._replica.max_depth)
        if draft.features:
            return HeadProposer(cache, max_tokens, shape, usual_reading, target_cache)
        return ModelProposer(cache, max_tokens, shape, usual_reading)

    def _draft_costs(self, draft: ModelConfig) -> CostModel:
        by_rows = measure_rows(self.executor, self._limits.max_num_batched_tokens, draft=True)
        return CostModel(by_rows, draft_block=draft.draft_block)

    def _speculator(self, target_cache: KVCacheManager) -> Speculator:
        options = self._options
        draft = self._replica.draft
        if options.draft_model is None:
            return Speculator()
        controller = None
        if options.num_speculative_tokens == "auto":
            draft_costs = self._draft_costs(draft) if draft else None
            controller = DepthController(self._replica.max_depth, self.costs, draft_costs)
        proposer = self._proposer(draft, target_cache) if draft else HOST_PROPOSERS[options.draft_model]()
        stepwise = not (self.executor.asynchronous or self._replica.head)
        return Speculator(
            self._replica.max_depth, controller, proposer, self._run_drafter, longest_copy=MAX_DEPTH, stepwise=stepwise
        )

    def describe(self) -> str:
        options = self._options
        kv_tokens, description, dma_placement, most_in_a_round = self.executor.loaded
        if options.tensor_parallel_size > 1:
            description = f"{options.tensor_parallel_size} shards on {description}"
        description += f", KV for {kv_tokens} tokens"
        if self._replica.cache.groups.have_windows:
            description += " (and for more as windows free theirs)"
        if cells := self._replica.cache.cells:
            description += f" (of which each request's recurrent state takes {2 * cells.blocks * options.block_size})"
        description += (
            f", batches of {self._limits.max_num_seqs} sequences and {self._limits.max_num_batched_tokens} tokens"
        )
        if options.draft_model:
            drafter = describe_draft(self._replica.draft) if self._replica.draft else options.draft_model
            description += f", drafts from {drafter} at depth {options.num_speculative_tokens}"
        if any(most_in_a_round):
            description += f", whole rounds for up to {max(most_in_a_round)} sequences"
        if dma_placement:
            description += f", host KV for {self._host_tokens} tokens copied by a {dma_placement}"
        return description


def round_depths(replica: ReplicaConfig) -> list[int]:
    """The depths at which whole rounds can run.

    There are none with shards, of which only one has the drafter, nor with a tap, as a round returns no hidden states.
    """
    options = replica.options
    most = replica.max_depth
    if options.ranks > 1 or replica.tap or not (replica.draft and most):
        return []
    return list(range(1, most + 1)) if options.num_speculative_tokens == "auto" else [most]


def start_stepping(replica: ReplicaConfig) -> StepEngine:
    options = replica.options
    with EngineBuilder(replica, round_depths=round_depths(replica)) as builder:
        scheduler = builder.scheduler(looks_ahead=options.lookahead == "on")
        description = builder.describe()
        return StepEngine(builder.executor, scheduler, builder.recorder, description, counts_ticks=options.ranks > 1)
