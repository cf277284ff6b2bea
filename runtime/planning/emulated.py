"""A profile of emulated cards. It is worked out from the card's figures, so nothing has to run."""

import numpy as np

from runtime.engine.config.limits import LEAST_BATCH
from runtime.engine.config.options import EngineOptions
from runtime.executor.emulated.card import Card
from runtime.executor.emulated.counting import CountingKernels
from runtime.executor.emulated.roofline import Roofline
from runtime.executor.emulated.stage import adapter_stage
from runtime.model.config import ModelConfig
from runtime.model.decoder import Stage
from runtime.model.drafters.vocabulary import draft_vocabulary_for
from runtime.model.graphs import token_counts
from runtime.model.kv_cache import CacheLayout
from runtime.model.sharding import ShardedStage
from runtime.model.weight_shapes import WeightShapes
from runtime.pipeline.splitting import allowed_splits, exit_layer_for, split_layers
from runtime.planning.hardware import card_of
from runtime.planning.profile import Profile, shape_of, tick_name

_ROWS = token_counts(4096)
# An emulated card idles this long for a round, and for each request in it, on the host of docs/performance.md.
_ROUND_HOST_SECONDS = 6e-4
_REQUEST_HOST_SECONDS = 4e-5


class EmulatedTicks:
    """A model's times on stages × shards of a card, from the recordings that an emulated card is charged by."""

    def __init__(
        self, card: Card, config: ModelConfig, stages: int = 1, shards: int = 1, speculating: bool = False
    ) -> None:
        split = split_layers(config, stages, speculating, exit_layer_for(config, stages) if speculating else None)
        kernels = CountingKernels(shards)
        parts = config, WeightShapes(config), kernels
        loaded = [
            ShardedStage(*parts, each, True, kernels) if shards > 1 else Stage(*parts, each, True) for each in split
        ]
        draft_vocabulary_for(loaded[-1], config.covered_tokens, range(config.vocab_size))
        like_layer = min(config.attention_layers, default=0)
        layout = CacheLayout(loaded[0].config, block_size=16, adapter_like=like_layer)
        self._stages = [Roofline(card, stage, layout) for stage in loaded]
        self._adapter = None
        if speculating:
            adapter = adapter_stage(loaded[0], like_layer, config.as_drafter().covered_tokens)
            self._adapter = Roofline(card, adapter, layout)
        self._card = card
        self._row_bytes = config.hidden_size * config.dtype.itemsize

    def prefill_seconds(self, prompts: int, length: int) -> float:
        """The seconds that all the layers take over that many whole prompts."""
        lengths = np.full(prompts, length)
        return sum(stage.forward(prompts * length, lengths, lengths).seconds for stage in self._stages)

    def stage_seconds(self, requests: int, context: int, query_len: int = 1) -> list[float]:
        rows = requests * query_len
        lengths = (np.full(requests, query_len), np.full(requests, context + query_len))
        last = self._stages[-1]
        seconds = [stage.forward(rows, *lengths).seconds for stage in self._stages]
        seconds[0] += self._stages[0].embedding(rows).seconds
        seconds[-1] += last.head(rows).plus(last.sampling(rows)).seconds
        if adapter := self._adapter:
            drafting = adapter.forward(rows, *lengths).plus(adapter.head(rows)).plus(adapter.sampling(rows, rows))
            seconds[0] += drafting.plus(adapter.around_an_adapter(rows, rows)).seconds
        return seconds

    def tick_seconds(self, requests: int, context: int, query_len: int = 1) -> float:
        """The longest of a stage, a link, and a batch's whole way divided by the batches that are on it at once."""
        seconds = self.stage_seconds(requests, context, query_len)
        hops = len(self._stages) - 1
        link = self._card.link_seconds(requests * query_len * self._row_bytes) if hops else 0.0
        return max(*seconds, link, (sum(seconds) + hops * link) / len(seconds))


def emulated_profile(
    options: EngineOptions, config: ModelConfig, devices: int, context: int, draft: ModelConfig | None
) -> Profile:
    card = card_of(options)
    memory = int(card.memory_bytes * options.gpu_memory_utilization)
    prefill_rows = options.max_num_batched_tokens or LEAST_BATCH.tokens
    prompts = max(1, prefill_rows // context)
    length = min(context, prefill_rows)
    token_seconds = EmulatedTicks(card, config).prefill_seconds(prompts, length) / (prompts * length)
    hardware = f"{devices} × emulated {card.name}"
    profile = Profile(config.name, shape_of(config), hardware, memory, devices, 0, context, token_seconds)
    slowdown = card.slowdown
    profile.round_host_seconds = _ROUND_HOST_SECONDS / slowdown, _REQUEST_HOST_SECONDS / slowdown

    def add(name: str, ticks: EmulatedTicks) -> None:
        profile.ticks[name] = [(rows, ticks.tick_seconds(rows, context)) for rows in _ROWS]
        profile.key_seconds[name] = (ticks.tick_seconds(64, context) - ticks.tick_seconds(64, 0)) / (64 * context)

    for ranks in (count for count in range(1, devices + 1) if devices % count == 0 or count in (2, 4, 8)):
        for stages, shards in allowed_splits(config, ranks):
            for speculating in {False, stages > 1}:
                add(tick_name(stages, shards, speculating), EmulatedTicks(card, config, stages, shards, speculating))
    if draft:
        profile.draft_model = draft.name
        add("draft", EmulatedTicks(card, draft))
    return profile
