"""A profile of emulated cards. It is worked out from the card's figures, so nothing has to run."""

import numpy as np

from runtime.engine.config.limits import LEAST_BATCH
from runtime.engine.config.options import EngineOptions
from runtime.executor.emulated.card import Card
from runtime.executor.emulated.roofline import Roofline
from runtime.model.config import ModelConfig
from runtime.model.graphs import token_counts
from runtime.pipeline.splitting import allowed_splits, exit_layer_for, split_layers
from runtime.planning.hardware import card_of
from runtime.planning.profile import Profile, shape_of, tick_name

_ROWS = token_counts(4096)
_ROUND_HOST_SECONDS, _REQUEST_HOST_SECONDS = (
    6e-4,
    4e-5,
)  # an emulated card's idle time, on the host of docs/performance.md


class EmulatedTicks:
    """A model on stages × shards of a card."""

    def __init__(
        self, card: Card, config: ModelConfig, stages: int = 1, shards: int = 1, speculating: bool = False
    ) -> None:
        split = split_layers(config, stages, speculating, exit_layer_for(config, stages) if speculating else None)
        self._stages = [Roofline(card, config, config.kinds[each.start : each.stop], shards) for each in split]
        like_first = [config.kinds[0]._replace(recurrent=False)]
        self._adapter = Roofline(card, config.as_drafter(), like_first, shards) if speculating else None
        self._card = card
        self._row_bytes = config.hidden_size * config.dtype.itemsize

    def stage_seconds(self, requests: int, context: int, query_len: int = 1) -> list[float]:
        rows = requests * query_len
        lengths = (np.full(requests, query_len), np.full(requests, context + query_len))
        first, last = self._stages[0], self._stages[-1]
        seconds = [stage.forward(rows, *lengths).seconds for stage in self._stages]
        seconds[0] += first.embedding(rows).seconds
        seconds[-1] += last.head(rows).plus(last.sampling(rows, 0)).seconds
        if adapter := self._adapter:
            drafting = adapter.forward(rows, *lengths).plus(adapter.head(rows)).plus(adapter.sampling(rows, rows))
            seconds[0] += drafting.plus(adapter.around_an_adapter(rows, rows)).seconds
        return seconds

    def tick_seconds(self, requests: int, context: int, query_len: int = 1) -> float:
        """The slowest stage's, or the link's; or a batch's way round, shared among the batches on it."""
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
    prompts = np.full(max(1, prefill_rows // context), min(context, prefill_rows))
    prefill_rows = int(prompts.sum())
    prefill = Roofline(card, config, config.kinds, 1).forward(prefill_rows, prompts, prompts)
    hardware = f"{devices} × emulated {card.name}"
    profile = Profile(
        config.name, shape_of(config), hardware, memory, devices, 0, context, prefill.seconds / prefill_rows
    )

    profile.round_host_seconds = (
        _ROUND_HOST_SECONDS / card.figures.slowdown,
        _REQUEST_HOST_SECONDS / card.figures.slowdown,
    )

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
