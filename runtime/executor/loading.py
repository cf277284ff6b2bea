"""Loads one rank's share of a model: sizes its cache, and builds its runners."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from runtime.executor.copier import Copier
from runtime.executor.links import Links
from runtime.executor.memory import Room, kv_blocks, room_on
from runtime.executor.spec import AdapterSpec, ExecutorSpec, Post
from runtime.kernels import kernels_for
from runtime.model.adapter import Adapter
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafting import DraftModel
from runtime.model.lora import open_weights
from runtime.model.runner import Runner
from runtime.model.sharding import ShardedStage, shard_config
from runtime.model.shortlist import shortlist_for
from runtime.model.weights import SafetensorsWeights
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.host_store import HostStore

LEAST_SHARE_TO_SAVE = 0.05
_MOST_SCRATCH_ROWS = 512  # in a forward that warms up or is timed


@dataclass
class Holdings:
    """What a rank computes with."""

    runner: Runner
    drafter: DraftModel | None  # in a pool's draft worker, it has the same runner
    adapter: Adapter | None
    copier: Copier | None
    tap: Tensor | None  # each forward fills its first rows
    eager: bool


def load_runner(config: ModelConfig, load_format: str, cache: Tensor) -> Runner:
    """A whole model over `cache`."""
    return Runner(Stage(config, open_weights(config, load_format, cache.device), kernels_for(cache.device)), cache)


class Loader:
    def __init__(self, spec: ExecutorSpec, post: Post, device: torch.device, links: Links) -> None:
        self._spec, self._post, self._device, self._links = spec, post, device, links
        self._stage = post.rank // spec.shards
        self._layers = spec.layers_of(self._stage)
        self._own = shard_config(spec.model, spec.shards)
        self._draft = spec.draft if post.rank == 0 else None
        self._target_vocab_size = spec.draw_below or spec.model.vocab_size
        self._adapter = spec.adapter if self._stage == 0 else None
        self._layout = self._own.kv_layout(spec.limits.block_size, len(self._layers) + bool(self._adapter))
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
        shortlist_bytes = (own.as_drafter(adapter.shortlist) if adapter else own).shortlist_bytes
        return sum(own.bytes_of(own.kinds[layer]) for layer in layers) + table_bytes + shortlist_bytes

    def _blocks_that_fit(self) -> int:
        spec, size, block_bytes = self._spec, self._weight_bytes(), self._layout.block_bytes
        part = "the draft " if spec.draw_below else f"rank {self._post.rank} of " if spec.ranks > 1 else ""
        weights = {part + spec.model.name: size}
        neighbours = [*self._post.neighbours, *[size] * (self._links.sharers - 1)]
        if self._draft:
            weights[f"the draft {self._draft.name}"] = self._draft.weight_bytes
            block_bytes += self._draft.kv_layout(spec.limits.block_size).block_bytes
        return kv_blocks(spec.limits, spec.model, self._room(), weights, block_bytes, neighbours)

    def _load_runner(self, cache: Tensor) -> tuple[Runner, Tensor | None]:
        spec, shards = self._spec, self._links.shards
        weights = open_weights(spec.model, spec.load_format, self._device)
        parts = spec.model, weights, kernels_for(self._device), self._layers, self._adapter is not None
        stage = ShardedStage(*parts, shards) if shards else Stage(*parts, self._embedding_on_host)
        if spec.tapped_layer is None or spec.tapped_layer not in self._layers:
            return Runner(stage, cache), None
        tap = stage.new_hidden(spec.limits.max_num_batched_tokens + _MOST_SCRATCH_ROWS)
        return Runner(stage, cache, {self._layers.index(spec.tapped_layer): tap}), tap

    def _allocate(self, blocks: int) -> tuple[Tensor, Copier | None]:
        if not self._spec.host_tokens:
            return allocate_cache(self._layout, blocks, self._device), None
        store = HostStore(self._layout, self._spec.host_tokens, self._post.host_fd)
        copier = Copier(store, blocks, self._device, self._spec.dma_placement)
        return copier.cache, copier

    def _load_adapter(self, adapter: AdapterSpec, first: Runner) -> Adapter:
        stored = SafetensorsWeights(self._spec.model, self._device, Path(adapter.weights_file).expanduser())
        settings = adapter.like_layer, adapter.predicts_length, adapter.shortlist
        return Adapter(first.stage, self._cache[:, -1:], stored, *settings)

    def _draft_cache(self, draft: ModelConfig, blocks: int) -> Tensor:
        return allocate_cache(draft.kv_layout(self._spec.limits.block_size), blocks, self._device)

    def _load_drafter(self, draft: ModelConfig, cache: Tensor) -> DraftModel:
        """A draft with more padding in its vocabulary draws only below the target's."""
        runner = load_runner(draft, self._spec.load_format, cache)
        drawable, stage = range(min(draft.vocab_size, self._target_vocab_size)), runner.stage
        assert stage.head is not None
        stage.head = stage.kernels.first_outputs(stage.head, len(drawable))
        return DraftModel(runner, shortlist_for(stage, draft.covered_tokens, drawable))

    def _prepare(self, runner: Runner, query_lens: tuple[int, ...], eager: bool) -> None:
        runner.prepare(self._spec.limits.max_num_seqs, self._spec.limits.max_num_batched_tokens, query_lens, eager)

    def _runs_eagerly(self) -> bool:
        """gloo cannot be captured in a graph, so shards that use it do."""
        return self._spec.enforce_eager or (self._links.shards is not None and not self._links.use_nccl)

    def _room(self) -> Room:
        return room_on(self._device)

    def load(self) -> Holdings:
        spec, links = self._spec, self._links
        # Every rank uses the same block tables, so all take the least that any has room for.
        blocks = spec.blocks or min(map(int, links.exchange("blocks", self._blocks_that_fit())))
        self._cache, copier = self._allocate(blocks)
        eager = self._runs_eagerly()
        if spec.draw_below:
            alone = self._load_drafter(spec.model, self._cache)
            self._prepare(alone.runner, (1, spec.max_depth + 1), eager)
            return Holdings(alone.runner, alone, None, copier, None, eager)

        adapter = drafter = None
        runner, tap = self._load_runner(self._cache[:, : len(self._layers)])
        self._prepare(runner, (1, spec.max_depth + 1), eager)
        if self._adapter:
            adapter = self._load_adapter(self._adapter, runner)
            self._prepare(adapter.runner, (1,), eager)
        if self._draft:
            drafter = self._load_drafter(self._draft, self._draft_cache(self._draft, blocks))
            self._prepare(drafter.runner, (1, 2), spec.enforce_eager)
        return Holdings(runner, drafter, adapter, copier, tap, eager)
