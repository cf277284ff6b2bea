"""Emulated cards as a plan's hardware. Their times are worked out from the cards' figures, so nothing has to run."""

import functools
import math
import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runtime import cgroups
from runtime.engine.config.options import EngineOptions
from runtime.engine.startup import ReplicaConfig
from runtime.engine.trace import Trace
from runtime.executor.devices import device_names, emulated_cards, listed_devices, place_replica
from runtime.executor.emulated.card import Card
from runtime.executor.emulated.counting import CountingKernels
from runtime.executor.emulated.roofline import ROUND_KERNELS, ROUND_KERNELS_A_DRAFT, Cost, Requests, Roofline
from runtime.executor.emulated.stage import adapter_stage
from runtime.executor.memory import MemoryInfo, MemoryPlan
from runtime.executor.spec import AdapterSpec, RankPlacement, numerics_of
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.features import Fusion
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.graphs import launch_bound_tokens, token_counts
from runtime.model.kv_cache import CacheLayout
from runtime.model.sharding import ShardedStage
from runtime.model.weight_shapes import WeightShapes
from runtime.pipeline.splitting import allowed_splits, exit_layer_for, split_beside_a_draft, split_layers
from runtime.planning.hardware import CARDS_A_MACHINE, HostCosts, Step
from runtime.planning.layouts import Layout
from runtime.planning.profile import DRAFT, Profile, shape_of, tick_name

# These were measured on the host of docs/performance.md, with a core for each process. `HostCosts` describes them.
_STEP_HOST_SECONDS = 4e-4, 1.2e-5
_ROUND_HOST_SECONDS = 8e-4, 4e-5
_HAND_OVER_SECONDS = 6e-4
_MOST_RESIDENT = 2**20  # A pool's worker may keep the KV of all its requests.


def _usual_adapter(config: ModelConfig) -> AdapterSpec:
    """The adapter that a plan prices. It has no weights, and is like the model's first layer with attention."""
    like_layer = min(config.attention_layers, default=0)
    return AdapterSpec("", like_layer, predicts_length=False, draft_vocab_size=config.as_drafter().covered_tokens)


class StagePrices:
    """One stage on one card, priced by the recording that an emulated run is charged by."""

    def __init__(self, card: Card, stage: Stage, speculating: bool, head: ModelConfig | None) -> None:
        adapter = _usual_adapter(stage.whole_config)
        layout = CacheLayout(stage.config, block_size=16, adapter_like=adapter.like_layer)
        self._stage = stage
        self._roofline = Roofline(card, stage, layout)
        self._fusing = None
        if head and stage.final_norm is not None:
            self._fusing = self._roofline.fusing(Fusion(head, WeightShapes(head), stage))
        self._adapter = None
        if speculating:
            self._adapter = Roofline(card, adapter_stage(stage, adapter.like_layer, adapter.draft_vocab_size), layout)
        self._graph_rows = token_counts(launch_bound_tokens(stage.config))
        self._around_the_layers = functools.cache(self._price_around_the_layers)

    def _price_around_the_layers(self, rows: int, sampled: int) -> Cost:
        roofline = self._roofline
        cost = Cost() if self._stage.embedding is None else roofline.embedding(rows)
        if self._stage.final_norm is not None:
            cost = cost.plus(roofline.head(sampled)).plus(roofline.sampling(sampled))
            if self._stage.head_tokens is not None:
                cost = cost.plus(roofline.probabilities(sampled))
        if self._fusing:
            cost = cost.plus(self._fusing(rows))
        if adapter := self._adapter:
            drafting = adapter.head(sampled).plus(adapter.sampling(sampled, sampled))
            cost = cost.plus(drafting).plus(adapter.around_an_adapter(rows, sampled))
        return cost

    def cost(self, step: Step) -> Cost:
        decoding = max(1.0, step.requests) if step.requests else 0.0
        chunk = min(step.prefill_rows, step.prompt_len) or 1
        # A step has two shapes of request: those that decode, and chunks of prompts.
        query_lens = step.query_len, chunk
        # A chunk of a longer prompt has, on average, half of the rest before it.
        kv_lens = step.context + step.query_len, (step.prompt_len + chunk) / 2
        counts = decoding, step.prefill_rows / chunk
        requests = Requests(*np.array([query_lens, kv_lens, counts]))
        rows = math.ceil(decoding * step.query_len + step.prefill_rows)
        if rows <= self._graph_rows[-1]:
            rows = self._graph_rows[bisect_left(self._graph_rows, rows)]
        sampled = math.ceil(decoding * step.query_len + step.prefill_rows / step.prompt_len)
        cost = self._roofline.forward(rows, requests).plus(self._around_the_layers(rows, sampled))
        return cost.plus(self._adapter.forward(rows, requests)) if self._adapter else cost


def _load(config: ModelConfig, layers: range, shards: int) -> Stage:
    kernels = CountingKernels(shards, numerics_of(config))
    parts = config, WeightShapes(config), kernels, layers, True
    stage = ShardedStage(*parts, kernels) if shards > 1 else Stage(*parts)
    draft_vocabulary_for(stage, config.covered_tokens, range(config.head_outputs))
    return stage


class EmulatedModel:
    """A model on stages × shards of emulated cards. A stage's shards keep the pace of the slowest of their cards."""

    assumptions: Sequence[str] = ()
    error = 0.15  # `bench.plans` holds predictions to this.
    kv_tokens = most_requests = most_rows = 0  # `EmulatedHardware` finds these.

    def __init__(
        self,
        cards: Sequence[Card],
        config: ModelConfig,
        split: Sequence[range] | None = None,
        speculating: bool = False,
        head: ModelConfig | None = None,
    ) -> None:
        """`cards` has each rank's card, and `split` each stage's layers. By default there is one stage."""
        split = split or [range(config.layers)]
        shards = len(cards) // len(split)
        self._cards = list({id(card): card for card in cards}.values())
        self.config = config
        taps = head.features.taps if head and head.features else ()
        streams = 1 + sum(layer < split[-1].start for layer in taps)  # The last link carries the most taps.
        self._row_bytes = streams * config.hidden_size * config.dtype.itemsize
        self._token_bytes = config.kv_layout(1).token_bytes / min(shards, config.kv_heads)
        # Stages that are alike share their prices, and so are priced once for each step.
        alike: dict[object, StagePrices] = {}
        self._stages = []
        for number, layers in enumerate(split):
            kinds = repr([config.kinds[layer]._replace(rope=None) for layer in layers])
            is_first, is_last = number == 0, number == len(split) - 1
            own = {(id(card), kinds, is_first, is_last): card for card in cards[number * shards :][:shards]}
            for key, card in own.items():
                if key not in alike:
                    alike[key] = StagePrices(card, _load(config, layers, shards), speculating and is_first, head)
            self._stages.append([alike[key] for key in own])
        self._distinct = list(alike.values())
        self._costs = functools.cache(self._price)

    def _price(self, step: Step) -> list[Cost]:
        costs = {prices: prices.cost(step) for prices in self._distinct}
        return [max(map(costs.__getitem__, stage)) for stage in self._stages]

    def stage_seconds(self, step: Step) -> list[float]:
        return [cost.seconds for cost in self._costs(step)]

    def all_reduce_seconds(self, step: Step) -> float:
        return max(self._costs(step)).all_reduce_seconds

    def send_seconds(self, rows: float) -> float:
        if len(self._stages) == 1:
            return 0.0
        return max(card.link_seconds(rows * self._row_bytes) for card in self._cards)

    def copy_seconds(self, tokens: float) -> float:
        return max(card.host_link_seconds(tokens * self._token_bytes) for card in self._cards)


class EmulatedHardware:
    def __init__(self, options: EngineOptions, config: ModelConfig, draft: ModelConfig | None, devices: int) -> None:
        self._options = options
        self._config = config
        self._draft = draft
        self._cards = dict(zip(listed_devices(options.device), emulated_cards(options.device), strict=True))
        rates = {name: card.memory_gb_s * card.memory_share for name, card in self._cards.items()}
        self.devices: Sequence[str] = sorted(
            device_names(options.device, devices), key=lambda name: (-rates[name], name)
        )
        fastest = self._cards[self.devices[0]]
        # A slowdown shrinks the host's share, but less so where the processes of that run will share cores.
        processes_a_core = max(1.0, (devices + 1) / min(len(os.sched_getaffinity(0)), cgroups.cpu_quota()))
        slowdown = max(1.0, (options.emulated_slowdown or fastest.slowdown) / processes_a_core)
        self.host = HostCosts(
            (_STEP_HOST_SECONDS[0] / slowdown, _STEP_HOST_SECONDS[1] / slowdown),
            (_ROUND_HOST_SECONDS[0] / slowdown, _ROUND_HOST_SECONDS[1] / slowdown),
            _HAND_OVER_SECONDS / slowdown,
            (ROUND_KERNELS * fastest.kernel_seconds(0), ROUND_KERNELS_A_DRAFT * fastest.kernel_seconds(0)),
        )
        self.host_bytes = min(card.host_bytes for card in self._cards.values())
        self._model = functools.cache(self._new_model)
        self._split = functools.cache(self._new_split)

    @property
    def description(self) -> str:
        counts = Counter(self._cards[name].name for name in self.devices)
        return " and ".join(f"{count} × emulated {name}" for name, count in counts.items())

    def _new_split(self, layout: Layout) -> list[range]:
        config = self._config
        if layout.adapter:
            return split_layers(config, layout.stages, drafting=True, first=exit_layer_for(config, layout.stages))
        draft = self._draft if layout.draft_model else None
        return split_beside_a_draft(config, layout.stages, layout.shards, draft, layout.depth)

    def _new_model(
        self, devices: tuple[str, ...], split: tuple[range, ...], speculating: bool, drafting: bool, pooled: bool
    ) -> EmulatedModel:
        """The draft model if there is no `split`, and otherwise the target. The engine's own code sizes its memory."""
        config = self._config if split else self._draft
        assert config is not None
        cards = [self._cards[name] for name in devices]
        split = split or (range(config.layers),)
        shards = len(devices) // len(split)
        layout: dict[str, int | str] = {"pipeline_parallel_size": len(split), "tensor_parallel_size": shards}
        layout |= {"draft_model": "any", "draft_workers": 1, "target_workers": 1} if pooled else {}
        options = replace(self._options, **layout)  # type: ignore[arg-type]
        draft = self._draft if drafting else None
        replica = ReplicaConfig(options, config, draft, place_replica(",".join(devices), len(devices)), Trace())
        spec = replica.spec(
            stage_layers=list(map(len, split)),
            draft=None if pooled else draft,
            adapter=_usual_adapter(config) if speculating else None,
        )
        spec = replace(spec, resident_seqs=_MOST_RESIDENT if pooled else 0)
        # Only the first of a stage's ranks on each kind of card is sized, since the later ones hold no more.
        ranks = {(rank // shards, name): rank for rank, name in reversed(list(enumerate(devices)))}
        kv_tokens = []
        for (_, name), rank in ranks.items():
            card = self._cards[name]
            room = MemoryInfo(card.name, card.memory_bytes, card.memory_bytes)
            kv_tokens.append(MemoryPlan(spec, RankPlacement(name, rank), room).kv_tokens())
        model = EmulatedModel(cards, config, split, speculating, replica.head)
        model.kv_tokens = min(kv_tokens)
        model.most_requests = spec.limits.max_num_seqs
        model.most_rows = spec.limits.max_num_batched_tokens
        return model

    def target(self, layout: Layout, devices: Sequence[str]) -> EmulatedModel:
        split = self._split(layout._replace(devices=(), target_batch=0))
        speculating = bool(layout.adapter)
        drafting = bool(layout.draft_model)
        pooled = layout.draft_workers > 0
        return self._model(tuple(devices), tuple(split), speculating, drafting, pooled)

    def draft(self, layout: Layout, device: str) -> EmulatedModel:
        return self._model((device,), (), False, False, layout.draft_workers > 0)

    def further_layouts(self) -> list[Layout]:
        return []

    def doubts(self, layout: Layout, rows: float) -> list[str]:
        if layout.stages * layout.shards > CARDS_A_MACHINE:
            return [f"more than {CARDS_A_MACHINE} cards are taken to be linked as that many are"]
        return []

    def profile(self, context: int) -> Profile:
        """What a profiler would measure on these cards, if they are all of one kind."""
        if len(set(self.devices)) > 1:
            raise ValueError("a profile is of one kind of device, and these cards are mixed")
        config = self._config
        card = self._cards[self.devices[0]]
        models = {DRAFT: EmulatedModel([card], self._draft)} if self._draft else {}
        for ranks in range(1, len(self.devices) + 1):
            for stages, shards in allowed_splits(config, ranks):
                for adapter in (None, "any") if stages > 1 else (None,):
                    split = self._split(Layout((), 1, stages, shards, adapter=adapter))
                    name = tick_name(stages, shards, bool(adapter))
                    models[name] = EmulatedModel([card] * ranks, config, split, bool(adapter))
        (prefill_seconds,) = models[tick_name(1, 1)].stage_seconds(Step(0, 0, 1, context, context))
        memory = int(card.memory_bytes * self._options.gpu_memory_utilization)
        machine = self.description, memory, len(self.devices), 0
        profile = Profile(config.name, shape_of(config), *machine, context, prefill_seconds / context)
        profile.draft_model = self._draft.name if self._draft else None
        profile.round_host_seconds = self.host.round
        for name, model in models.items():
            profile.ticks[name] = [(rows, max(model.stage_seconds(Step(rows, context)))) for rows in token_counts(4096)]
        return profile
