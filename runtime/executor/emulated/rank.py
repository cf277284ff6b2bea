"""A rank on an emulated card. It replaces what a real one loads, and inherits all that it does."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from runtime.executor.copier import Copier
from runtime.executor.emulated.card import read_card
from runtime.executor.emulated.clock import Clock, EmulatedStopwatch
from runtime.executor.emulated.model import EmulatedCache, EmulatedStage, ScriptedAdapter, emulated_layout
from runtime.executor.emulated.roofline import Roofline, between_forwards
from runtime.executor.emulated.transfers import EmulatedCopier, EmulatedGroup
from runtime.executor.links import Links
from runtime.executor.loading import Loader
from runtime.executor.memory import MemoryInfo
from runtime.executor.rank import Rank
from runtime.executor.spec import AdapterSpec, ExecutorSpec, RankPlacement
from runtime.executor.stopwatch import Stopwatch
from runtime.model.config import LayerKind, ModelConfig
from runtime.model.drafters.adapter import Adapter
from runtime.model.drafters.draft_model import DraftModel
from runtime.model.drafters.rounds import Rounds
from runtime.model.graphs import Replay
from runtime.model.kv_cache import ADAPTER_LAYER, CacheLayout, KVCache
from runtime.model.runner import Runner
from runtime.paged_kv.cache import allocate_cache
from runtime.paged_kv.host_store import HostStore

_CPU = torch.device("cpu")


class _EmulatedRounds(Rounds):
    def __init__(self, clock: Clock, target: Runner, drafter: DraftModel, draft: ModelConfig, max_depth: int) -> None:
        super().__init__(target, drafter, draft, max_depth)
        self._clock = clock

    def _run(self, count: int, depth: int) -> None:
        self._clock.launch(between_forwards(self._clock.card, depth))
        super()._run(count, depth)


class _EmulatedLoader(Loader):
    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, links: Links, clock: Clock) -> None:
        links.sharers = links.exchange("card", placement.device).count(placement.device)
        self._clock = clock
        super().__init__(spec, placement, torch.device("meta"), links)  # which, as a card is, is not the host
        self._stored_layout = emulated_layout(1 + bool(self._adapter), spec.limits.block_size)

    def _room(self) -> MemoryInfo:
        card = self._clock.card
        return MemoryInfo(f"an emulated {card.name}", card.memory_bytes, card.memory_bytes)

    def _runs_eagerly(self) -> bool:
        return self._spec.enforce_eager

    def _allocate(self, kv_tokens: int) -> tuple[KVCache, Copier | None]:
        spec, shared, layout = self._spec, self._placement.host_fd, self._layout
        blocks = layout.groups.num_blocks(kv_tokens)
        if not spec.host_tokens:
            return EmulatedCache(layout, allocate_cache(self._stored_layout, blocks, _CPU)), None
        store = HostStore(self._stored_layout, spec.host_tokens * layout.groups.kv_groups, shared)
        token_bytes = layout.block.token_bytes
        copier = EmulatedCopier(store, blocks, spec.dma_placement, self._clock, token_bytes, shared is not None)
        return EmulatedCache(layout, copier.cache), copier

    def _stage_of(self, config: ModelConfig, kinds: Sequence[LayerKind], drafts: bool, sharded: bool) -> EmulatedStage:
        spec, links = self._spec, self._links
        roofline = Roofline(self._clock.card, config, kinds, spec.shards if sharded else 1)
        return EmulatedStage(
            replace(config, vocab_size=self._target_vocab_size),
            roofline,
            self._clock,
            is_first=links.previous is None,
            is_last=drafts or links.next is None,
            acceptance=spec.scripted_acceptance if drafts else None,
            align=links.shards.align if sharded and isinstance(links.shards, EmulatedGroup) else None,
        )

    def _load_runner(self, cache: KVCache) -> tuple[Runner, Tensor | None]:
        config = self._spec.model
        kinds = [self._spec.model.kinds[layer] for layer in self._layers]
        stage = self._stage_of(config, kinds, drafts=False, sharded=True)
        if self._embedding_on_host:
            stage.keep_embedding_on_host(config)
        stage.layer_numbers = self._layers
        return Runner(stage, cache), None

    def _load_adapter(self, adapter: AdapterSpec, first: Runner) -> Adapter:
        config = self._spec.model.as_drafter(adapter.draft_vocab_size)
        stage = self._stage_of(config, [config.kinds[adapter.like_layer]], drafts=True, sharded=True)
        stage.layer_numbers = range(ADAPTER_LAYER, 0)
        return ScriptedAdapter(stage, self._cache)

    def _draft_cache(self, draft: ModelConfig, kv_tokens: int) -> KVCache:
        layout = CacheLayout(draft, self._spec.limits.block_size)
        stored = emulated_layout(1, self._spec.limits.block_size)
        return EmulatedCache(layout, allocate_cache(stored, layout.groups.num_blocks(kv_tokens), _CPU))

    def _load_drafter(self, draft: ModelConfig, cache: KVCache) -> DraftModel:
        stage = self._stage_of(draft, draft.kinds, drafts=True, sharded=False)
        stage.layer_numbers = range(draft.layers)
        return DraftModel(Runner(stage, cache))

    def _recorded(self, run: Replay) -> Replay:
        def replay() -> None:
            self._clock.spend_launching(1)
            self._clock.graph_launched_at = time.monotonic()
            run()
            self._clock.graph_launched_at = None

        return replay

    def _load_rounds(self, target: Runner, drafter: DraftModel, draft: ModelConfig) -> Rounds:
        return self._captured(
            _EmulatedRounds(self._clock, target, drafter, draft, self._spec.max_depth), self._recorded
        )

    def _prepare(self, runner: Runner, query_lens: tuple[int, ...], eager: bool) -> None:
        if not eager:
            limits = self._spec.limits
            runner.capture(limits.max_num_seqs, limits.max_num_batched_tokens, query_lens, self._recorded)


class EmulatedRank(Rank):
    def __init__(self, spec: ExecutorSpec, placement: RankPlacement, card: str) -> None:
        self._clock = Clock(read_card(card))
        super().__init__(spec, placement, _CPU)

    def _open(self, placement: RankPlacement) -> tuple[Links, Loader]:
        spec = self._spec
        row_bytes = spec.model.hidden_size * spec.model.dtype.itemsize
        links = Links(spec, placement, _CPU, partial(EmulatedGroup, self._clock, row_bytes))
        return links, _EmulatedLoader(spec, placement, links, self._clock)

    def _stopwatch(self) -> Stopwatch:
        return EmulatedStopwatch(self._clock.stream)

    @property
    def asynchronous(self) -> bool:
        return True

    def _description(self) -> str:
        card = self._clock.card
        return f"an emulated {card.name}" + f" slowed {card.figures.slowdown:g} times" * (card.figures.slowdown != 1)
