"""Loads one rank's share of a model onto its device: the cache, the stage, and whatever drafts for it."""

from collections.abc import Callable, Collection
from functools import partial

from torch import Tensor

from runtime.executor.copier import Copier
from runtime.executor.devices.interface import Device
from runtime.executor.memory import MemoryPlan
from runtime.executor.process_groups import RankGroups
from runtime.executor.spec import ExecutorSpec, PoolTarget, RankPlacement
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.adapter import Adapter
from runtime.model.drafters.dflash import DFlash
from runtime.model.drafters.draft_model import DraftContext, DraftModel, Target
from runtime.model.drafters.eagle import EagleStage
from runtime.model.drafters.features import FeatureStore, Fusion, store_features
from runtime.model.drafters.head import AutoregressiveHead
from runtime.model.drafters.mtp import MtpStage
from runtime.model.drafters.rounds import Rounds
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.runner import Runner, StageForward
from runtime.model.sharding import ShardedStage, shard_config
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.host_store import HostStore

# How each kind of drafter loads. The keys are "model" and the values of `FeatureRecipe.kind`.
DRAFTERS: dict[str, Callable[[DraftContext], DraftModel]] = {
    "model": DraftModel.load,
    "eagle3": partial(AutoregressiveHead, EagleStage),
    "mtp": partial(AutoregressiveHead, MtpStage),
    "dflash": DFlash,
}
_MOST_SCRATCH_ROWS = 512  # the most rows of a forward that warms up or is timed


def _least_kv_tokens(plan: MemoryPlan, groups: RankGroups) -> int:
    """Every rank uses the same block tables, so all take the least that any has room for."""
    by_rank = groups.exchange("kv_tokens", plan.kv_tokens(groups.sharers))
    return min(map(int, by_rank))


class LoadedModel:
    """What a rank computes with. A pool's draft worker has no target, so its `runner` is its drafter's."""

    drafter: DraftModel | None = None
    adapter: Adapter | None = None
    copier: Copier | None = None
    features: FeatureStore | None = None  # if this rank makes a head's features
    rounds: Rounds | None = None
    tap: Tensor | None = None  # [rows, hidden_size]: the last forward's stream before `ExecutorSpec.tapped_layer`

    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, device: Device, groups: RankGroups) -> None:
        self._spec = spec
        self._device = device
        self._shards = groups.shards
        self._most_rows = spec.limits.max_num_batched_tokens + _MOST_SCRATCH_ROWS
        plan = MemoryPlan(spec, placement, device.memory())
        self.kv_tokens = spec.kv_tokens or _least_kv_tokens(plan, groups)
        cache = self._swappable_cache(plan.layout, placement.host_fd) if spec.host_tokens else self._cache(plan.layout)
        if target := spec.drafts_for:
            features = self._features_on_the_host(target, placement.target_host_fd)
            self.drafter = self._load_drafter(spec.model, cache, Target(target.model, None, features))
            self.runner = self.drafter.runner
            query_len = spec.model.draft_block or spec.max_depth + 1
            self._prepare(self.runner, query_len, forward=self.drafter.warm_up_forward)
        else:
            self._load_target(plan, placement.rank, cache)

    def _cache(self, layout: CacheLayout) -> KVCache:
        num_blocks = layout.groups.num_blocks(self.kv_tokens)
        return KVCache(layout, allocate_cache(self._device.stored_block(layout), num_blocks, self._device.torch_device))

    def _swappable_cache(self, layout: CacheLayout, host_fd: int | None) -> KVCache:
        """The copier allocates this cache, since a DMA process may have to map it."""
        store = HostStore(self._device.stored_block(layout), self._spec.host_tokens * layout.groups.kv_groups, host_fd)
        self.copier = self._device.new_copier(store, layout.groups.num_blocks(self.kv_tokens), layout)
        return KVCache(layout, self.copier.cache)

    def _features_on_the_host(self, target: PoolTarget, fd: int | None) -> FeatureStore | None:
        """A pool's targets write their features back with their KV, so a draft worker reads them where they land."""
        head = self._spec.model
        if fd is None:
            return None
        shard = shard_config(target.model, target.shards)
        layout = CacheLayout(shard, self._spec.limits.block_size, feature_bytes=head.feature_bytes)
        store = HostStore(self._device.stored_block(layout), target.host_tokens * layout.groups.kv_groups, fd)
        return self._device.feature_store(store.blocks, layout, head)

    def _load_target(self, plan: MemoryPlan, rank: int, cache: KVCache) -> None:
        spec = self._spec
        device = self._device
        parts = spec.model, device.open_weights(spec.model), device.kernels, plan.layers, plan.adapter is not None
        stage = ShardedStage(*parts, self._shards) if self._shards else Stage(*parts, plan.embedding_on_host)
        for_training = [layer for layer in plan.layers if layer == spec.tapped_layer]
        self.runner = runner = device.new_runner(stage, cache, {*spec.taps_of(rank), *for_training}, self._most_rows)
        self.tap = runner.taps[for_training[0]] if for_training else None
        if spec.head and rank == spec.features_rank:
            fusion = Fusion(spec.head, device.open_weights(spec.head), stage)
            self.features = device.feature_store(cache.blocks, cache.layout, spec.head)
            fuse = device.fusing(fusion, runner)
            runner.after_forward = partial(store_features, fuse, fusion.recipe.taps, runner.taps, self.features)
        if draft := plan.draft:
            draft_cache = self._cache(CacheLayout(draft, spec.limits.block_size))
            self.drafter = self._load_drafter(draft, draft_cache, Target(spec.model, stage, self.features))
        self._prepare(runner, spec.max_depth + 1, sharded=True)
        if plan.adapter:
            self.adapter = device.load_adapter(plan.adapter, stage, cache)
            self._prepare(self.adapter.runner, 1, sharded=True, forward=self.adapter.forward)
        if draft and self.drafter:
            query_len = draft.draft_block or draft.usual_reading(spec.max_depth)
            self._prepare(self.drafter.runner, query_len, forward=self.drafter.warm_up_forward)
            if spec.round_depths and self.runner.graphs and device.has_whole_rounds and (record := device.recorder()):
                self.rounds = Rounds(self.runner, self.drafter, draft, spec.max_depth)
                limits = spec.limits
                self.rounds.capture(limits.max_num_seqs, limits.max_num_batched_tokens, spec.round_depths, record)

    def _load_drafter(self, draft: ModelConfig, cache: KVCache, target: Target) -> DraftModel:
        device = self._device
        parts = device.kernels, device.open_weights, device.new_runner
        load = DRAFTERS[draft.features.kind if draft.features else "model"]
        return load(DraftContext(draft, cache, *parts, self._most_rows, target))

    def _prepare(
        self, runner: Runner, query_len: int, sharded: bool = False, forward: StageForward | None = None
    ) -> None:
        """Compiles the runner's kernels, and captures its graphs for decoding, for `query_len` and for prefill."""
        self._device.warm_up(runner, forward)
        if self._spec.enforce_eager or (sharded and self._shards and not self._shards.can_be_captured):
            return
        if record := self._device.recorder():
            limits = self._spec.limits
            most_tokens = min(limits.max_num_batched_tokens, runner.launch_bound_tokens)
            runner.capture(limits.max_num_seqs, most_tokens, (1, query_len), record)

    def load_in_place(self, changed: Collection[str]) -> None:
        """Reads the target's `changed` tensors again, from the update file."""
        if not self._spec.drafts_for:
            with self._device.kernels.packing_to_copy():
                self.runner.stage.load_in_place(self._device.open_weights(self._spec.model), changed)
        for drafter in (self.adapter, self.drafter):
            if drafter:
                drafter.target_changed(changed)
