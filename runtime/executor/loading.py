"""Loads one rank's share of a model: sizes its cache, and builds its runners."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from runtime.executor.copier import Copier
from runtime.executor.links import Links
from runtime.executor.memory import MemoryInfo, kv_blocks, memory_of
from runtime.executor.spec import AdapterSpec, ExecutorSpec, RankPlacement
from runtime.kernels import Matrix, kernels_for
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage, load_table
from runtime.model.drafters.adapter import Adapter
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.drafters.eagle import EagleFusion, EagleStage
from runtime.model.drafters.features import (
    FeatureModel,
    FeatureStage,
    FeatureStore,
    FeatureWriter,
    Fusion,
    final_stream,
)
from runtime.model.drafters.mtp import MTP_PREFIX, MtpStage
from runtime.model.drafters.rounds import Rounds
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.graphs import Recorder, cuda_recorder
from runtime.model.kv_cache import CacheLayout, KVCache
from runtime.model.loading.checkpoint import TABLES
from runtime.model.loading.lora import open_weights
from runtime.model.loading.tensors import Tensors
from runtime.model.loading.weights import SafetensorsWeights
from runtime.model.runner import Runner
from runtime.model.sharding import ShardedStage, shard_config
from runtime.model.weight_updates.in_place import load_in_place
from runtime.paged_kv.host_store import HostStore

LEAST_SHARE_TO_SAVE = 0.05
_MOST_SCRATCH_ROWS = 512  # in a forward that warms up or is timed


@dataclass
class LoadedModel:
    """What a rank computes with."""

    runner: Runner
    kv_tokens: int
    drafter: DraftModel | None  # in a pool's draft worker, it has the same runner
    adapter: Adapter | None
    copier: Copier | None
    tap: Tensor | None  # each forward fills its first rows
    eager: bool
    rounds: Rounds | None = None


def load_runner(config: ModelConfig, load_format: str, cache: KVCache) -> Runner:
    """A whole model over `cache`."""
    device = cache.blocks.device
    return Runner(Stage(config, open_weights(config, load_format, device), kernels_for(device)), cache)


class Loader:
    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, device: torch.device, links: Links) -> None:
        self._spec, self._placement, self._device, self._links = spec, placement, device, links
        self._stage = placement.rank // spec.shards
        self._layers = spec.layers_of(self._stage)
        self._own = shard_config(spec.model, spec.shards)
        self._draft = spec.draft if placement.rank == 0 else None
        self._target_vocab_size = spec.draw_below or spec.model.vocab_size
        self._adapter = spec.adapter if self._stage == 0 else None
        adapter_like = self._adapter.like_layer if self._adapter else None
        feature_bytes = self._draft.feature_bytes if self._draft else 0
        self._layout = CacheLayout(self._own, spec.limits.block_size, self._layers, adapter_like, feature_bytes)
        self._most_rows = spec.limits.max_num_batched_tokens + _MOST_SCRATCH_ROWS
        # A first stage that drafts also holds a head. An embedding of its own can then stay in host memory (section
        # 6). That adds to every tick, so it is done only where it gains a fair share of KV.
        self._embedding_on_host = False
        if self._adapter and not spec.model.tied_head and spec.shards == 1 and device.type != "cpu":
            spare = self._room().free - self._weight_bytes()
            self._embedding_on_host = spec.model.embedding_bytes > LEAST_SHARE_TO_SAVE * spare

    def _weight_bytes(self) -> int:
        own, adapter = self._own, self._adapter
        has_embedding = self._stage == 0 and not self._embedding_on_host
        has_head = self._links.next is None or adapter is not None
        tables = has_embedding * own.embedding_bytes, has_head * own.head_bytes
        layers = [*self._layers, adapter.like_layer] if adapter else self._layers
        table_bytes = max(tables) if own.tied_head else sum(tables)
        draft_head_bytes = (own.as_drafter(adapter.draft_vocab_size) if adapter else own).draft_head_bytes
        return sum(own.bytes_of(own.kinds[layer]) for layer in layers) + table_bytes + draft_head_bytes

    def _draft_bytes(self, draft: ModelConfig) -> int:
        """Without the tables that it shares with the target."""
        borrowed = draft.features.borrowed_tables if draft.features and self._spec.shards == 1 else []
        sizes = dict(zip(TABLES, (draft.embedding_bytes, 0 if draft.tied_head else draft.head_bytes), strict=True))
        return draft.weight_bytes - sum(sizes[name] for name in borrowed)

    def _kv_tokens_that_fit(self) -> int:
        spec, block_size = self._spec, self._spec.limits.block_size
        size = self._weight_bytes()
        token_bytes = self._layout.token_bytes + self._layout.token_id_bytes
        part = f"rank {self._placement.rank} of " if spec.ranks > 1 else ""
        weights = {("the draft " if spec.draw_below else part) + spec.model.name: size}
        neighbours = [*self._placement.neighbours, *[size] * (self._links.sharers - 1)]
        if self._draft:
            weights[f"the draft {self._draft.name}"] = self._draft_bytes(self._draft)
            draft_layout = CacheLayout(self._draft, block_size)
            token_bytes += draft_layout.token_bytes + draft_layout.token_id_bytes
        all_groups = [CacheLayout(model, block_size).groups for model in (self._own, spec.draft) if model]
        state_blocks = max(groups.tokens_beside_kv(spec.model.context) for groups in all_groups) // block_size
        kv_groups = max(groups.kv_groups for groups in all_groups)
        sizes = weights, token_bytes * block_size, neighbours, state_blocks, kv_groups
        return block_size * kv_blocks(spec.limits, spec.model, self._room(), *sizes)

    def _load_runner(self, cache: KVCache) -> tuple[Runner, Tensor | None]:
        spec, shards = self._spec, self._links.shards
        weights = open_weights(spec.model, spec.load_format, self._device)
        parts = spec.model, weights, kernels_for(self._device), self._layers, self._adapter is not None
        stage = ShardedStage(*parts, shards) if shards else Stage(*parts, self._embedding_on_host)
        taps: dict[int, Tensor] = defaultdict(partial(stage.new_hidden, self._most_rows))
        tap = write_features = None
        if spec.tapped_layer is not None and spec.tapped_layer in self._layers:
            tap = taps[self._layers.index(spec.tapped_layer)]
        if (draft := self._draft) and draft.features:
            streams = [taps[layer] for layer in draft.features.taps]
            write_features = FeatureWriter(streams, self._fusion(draft, stage), FeatureStore(self._cache, draft)).write
        return Runner(stage, cache, dict(taps), write_features), tap

    def _fusion(self, draft: ModelConfig, target: Stage) -> Fusion:
        if draft.features and not draft.features.fuses:
            return final_stream(target)
        return EagleFusion(draft, open_weights(draft, self._spec.load_format, self._device), target.kernels)

    def _allocate(self, kv_tokens: int) -> tuple[KVCache, Copier | None]:
        layout = self._layout
        if not self._spec.host_tokens:
            return KVCache.allocate(layout, kv_tokens, self._device), None
        store = HostStore(layout.block, self._spec.host_tokens * layout.groups.kv_groups, self._placement.host_fd)
        copier = Copier(store, layout.groups.num_blocks(kv_tokens), self._device, self._spec.dma_placement)
        return KVCache(layout, copier.cache), copier

    def _load_adapter(self, adapter: AdapterSpec, first: Runner) -> Adapter:
        stored = SafetensorsWeights(self._spec.model, self._device, Path(adapter.weights_file).expanduser())
        settings = adapter.like_layer, adapter.predicts_length, adapter.draft_vocab_size
        return Adapter(first.stage, self._cache, stored, *settings)

    def _draft_cache(self, draft: ModelConfig, kv_tokens: int) -> KVCache:
        return KVCache.allocate(CacheLayout(draft, self._spec.limits.block_size), kv_tokens, self._device)

    def _load_drafter(self, draft: ModelConfig, cache: KVCache) -> DraftModel:
        """A draft with more padding in its vocabulary draws only below the target's."""
        runner = load_runner(draft, self._spec.load_format, cache)
        drawable = range(min(draft.vocab_size, self._target_vocab_size))
        stage = runner.stage
        assert stage.head is not None
        stage.head = stage.kernels.first_outputs(stage.head, len(drawable))
        return DraftModel(runner, draft_vocabulary_for(stage, draft.covered_tokens, drawable))

    def _whole_table(self, target: Stage, name: str) -> Matrix:
        """The target's. The drafter has no shards, so beside a shard it needs a copy."""
        own = target.embedding if name == TABLES[0] else target.head
        if own and self._spec.shards == 1:
            return own
        weights = open_weights(self._spec.model, self._spec.load_format, self._device)
        name = TABLES[0] if self._spec.model.tied_head else name
        return load_table(Tensors(self._spec.model, weights), name, target.kernels)

    def _load_feature_stage(self, draft: ModelConfig, target: Stage) -> FeatureStage:
        assert draft.features
        names = draft.features.borrowed_tables[: 1 if draft.tied_head else None]
        borrowed = {name: self._whole_table(target, name) for name in names}
        weights = open_weights(draft, self._spec.load_format, self._device)
        return (MtpStage if draft.is_mtp else EagleStage)(draft, weights, target.kernels, borrowed, self._most_rows)

    def _load_feature_model(self, draft: ModelConfig, cache: KVCache, target: Stage) -> FeatureModel:
        stage = self._load_feature_stage(draft, target)
        vocabulary = draft_vocabulary_for(stage, draft.covered_tokens, range(draft.head_outputs))
        return FeatureModel(stage, cache, FeatureStore(self._cache, draft), vocabulary)

    def _load_rounds(self, target: Runner, drafter: DraftModel, draft: ModelConfig) -> Rounds | None:
        if self._device.type != "cuda":
            return None
        return self._captured(Rounds(target, drafter, draft, self._spec.max_depth), cuda_recorder(self._device))

    def _captured(self, rounds: Rounds, record: Recorder) -> Rounds:
        limits = self._spec.limits
        rounds.capture(limits.max_num_seqs, limits.max_num_batched_tokens, self._spec.round_depths, record)
        return rounds

    def _prepare(self, runner: Runner, query_lens: tuple[int, ...], eager: bool) -> None:
        runner.prepare(self._spec.limits.max_num_seqs, self._spec.limits.max_num_batched_tokens, query_lens, eager)

    def _runs_eagerly(self) -> bool:
        """A graph can capture neither gloo's collectives nor the reference kernels."""
        uses_gloo = self._links.shards is not None and not self._links.use_nccl
        return self._spec.enforce_eager or uses_gloo or not kernels_for(self._device).can_be_captured

    def _room(self) -> MemoryInfo:
        return memory_of(self._device)

    def load(self) -> LoadedModel:
        spec, links = self._spec, self._links
        # Every rank uses the same block tables, so all take the least that any has room for.
        kv_tokens = spec.kv_tokens or min(map(int, links.exchange("kv_tokens", self._kv_tokens_that_fit())))
        self._cache, copier = self._allocate(kv_tokens)
        eager = self._runs_eagerly()
        if spec.draw_below:
            alone = self._load_drafter(spec.model, self._cache)
            self._prepare(alone.runner, (1, spec.max_depth + 1), eager)
            return LoadedModel(alone.runner, kv_tokens, alone, None, copier, None, eager)

        adapter = drafter = rounds = None
        runner, tap = self._load_runner(self._cache)
        self._prepare(runner, (1, spec.max_depth + 1), eager)
        if self._adapter:
            adapter = self._load_adapter(self._adapter, runner)
            self._prepare(adapter.runner, (1,), eager)
        if draft := self._draft:
            cache = self._draft_cache(draft, kv_tokens)
            drafter = (
                self._load_feature_model(draft, cache, runner.stage)
                if draft.features
                else self._load_drafter(draft, cache)
            )
            self._prepare(drafter.runner, (1, draft.usual_reading(spec.max_depth)), spec.enforce_eager)
            rounds = self._load_rounds(runner, drafter, draft) if spec.round_depths and not eager else None
        return LoadedModel(runner, kv_tokens, drafter, adapter, copier, tap, eager, rounds)

    def load_in_place(self, loaded_model: LoadedModel, changed: Collection[str]) -> None:
        """Takes the tensors that have just been put in force in the update file."""
        model, stage, drafter = self._spec.model, loaded_model.runner.stage, loaded_model.drafter
        with stage.kernels.packing_to_copy():
            stage.load_in_place(open_weights(model, self._spec.load_format, self._device), changed)
        if not any(name in TABLES or name.startswith(MTP_PREFIX) for name in changed):
            return
        if self._draft and isinstance(drafter, FeatureModel):
            load_in_place(drafter.stage.from_the_target, self._load_feature_stage(self._draft, stage).from_the_target)
        for vocabulary in (each.vocabulary for each in (loaded_model.adapter, drafter) if each and each.vocabulary):
            vocabulary.refresh()
