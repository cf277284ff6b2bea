"""The ticks of a replica that is one executor: plain, with a draft model, or with speculative stages."""

import math
from collections.abc import Sequence

from runtime.costs import BLOCK_READING_SHARE
from runtime.model.drafters.rounds import MOST_SEQUENCES
from runtime.model.sampling.sampler import LOGIT_ROWS
from runtime.pipeline.selection import rows_per_tick, tokens_per_tick
from runtime.planning.hardware import HostCosts, Model, Step
from runtime.planning.layouts import Layout
from runtime.planning.serving import Replica, Workload
from runtime.speculation.depth import tokens_per_round

_BOOKKEEPING_STEPS_A_BLOCK = 3  # A whole round's integers take as long for a block as for this many drafting steps.


def on_host(costs: tuple[float, float], requests: float) -> float:
    for_the_batch, for_a_request = costs
    return for_the_batch + requests * for_a_request


def gains_of_a_round(acceptance: float, depth: int) -> list[float]:
    """The chance that a round gains 0, 1, ... tokens."""
    return [0.0, *(acceptance**accepted * (1 - acceptance) for accepted in range(depth)), acceptance**depth]


def rounds_for(workload: Workload, depth: int) -> float:
    """The rounds of a request. Its last one has room for fewer drafts than the others, and so gains fewer tokens."""
    gained = tokens_per_round(workload.acceptance, depth)
    lost_at_the_end = sum(drafts * workload.acceptance**drafts for drafts in range(depth + 1)) / gained
    return min(workload.new_tokens - 1, (workload.new_tokens - 1 + lost_at_the_end) / gained)


def drafting_seconds(draft: Model, workload: Workload, requests: float, depth: int, prefill_rows: float) -> float:
    """The first forward also reads any prompts. A head's reads every token that the last round gained."""
    gained = tokens_per_round(workload.acceptance, depth) if draft.config.features else 1
    if block := draft.config.draft_block:
        reading = (prefill_rows + requests * gained) * BLOCK_READING_SHARE
        return draft.stage_seconds(Step(requests, workload.context, block, reading, workload.prompt_tokens))[0]
    (step,) = draft.stage_seconds(Step(requests, workload.context))
    (first,) = draft.stage_seconds(Step(requests, workload.context, gained, prefill_rows, workload.prompt_tokens))
    return first + (depth - 1) * step


class PlainReplica(Replica):
    """One device, TP or PP. A pipeline's requests make a batch for each stage."""

    idle_ticks = 1
    query_len = 1

    def __init__(self, workload: Workload, layout: Layout, target: Model, most_running: float, host: HostCosts) -> None:
        super().__init__(workload, target, most_running)
        self.stages = layout.stages
        self._layout = layout
        self._host = host
        self._limit_rows(1 if layout.adapter else (1 + layout.depth) / layout.stages)

    @property
    def decoding_ticks(self) -> float:
        return (self.workload.new_tokens - 1) * self.stages

    def decoding_step(self, batch: float) -> Step:
        requests = batch / self.stages
        return Step(requests, self.workload.context, self.query_len, 0.0, self.workload.prompt_tokens)

    def _tick_of(self, stages: Sequence[float], step: Step, batch: float, hand_over: float) -> float:
        """The longest of the busiest stage, a link, and a batch's whole way, each shared among the ticks of a round."""
        send = self.target.send_seconds(max(1.0, step.requests) * step.query_len + step.prefill_rows)
        in_use = 1.0 if step.prefill_rows else min(1.0, batch / self.stages)
        whole_way = sum(stages) + (self.stages - 1) * send + hand_over
        return max(max(*stages, send) * in_use, whole_way / self.stages)

    def tick_seconds(self, batch: float, prefill_rows: float = 0.0) -> float:
        step = self.decoding_step(batch)._replace(prefill_rows=prefill_rows)
        hand_over = self._host.hand_over if self.stages > 1 else 0.0
        on_devices = self._tick_of(self.target.stage_seconds(step), step, batch, hand_over)
        return max(on_devices, on_host(self._host.step, step.requests))

    def _limit_of_decoding(self, batch: float) -> str:
        if batch < self.stages:
            return "bubbles"
        step = self.decoding_step(batch)
        if self.tick_seconds(batch) <= on_host(self._host.step, step.requests):
            return "the host"
        is_link_bound = self.target.send_seconds(step.requests * step.query_len) > max(self.target.stage_seconds(step))
        return "the link" if is_link_bound else super()._limit_of_decoding(batch)


class DraftingReplica(PlainReplica):
    """A draft model on the first rank, which drafts before each of that rank's forwards."""

    def __init__(
        self, workload: Workload, layout: Layout, target: Model, most_running: float, host: HostCosts, draft: Model
    ) -> None:
        super().__init__(workload, layout, target, most_running, host)
        self.query_len = layout.depth + 1
        self._draft = draft
        self.idle_ticks = int(layout.stages * layout.shards == 1)  # Only a whole round is planned ahead.
        self._note_drift(rounds_for(workload, layout.depth), gains_of_a_round(workload.acceptance, layout.depth))

    @property
    def decoding_ticks(self) -> float:
        return rounds_for(self.workload, self._layout.depth) * self.stages

    def _between_parts(self, step: Step) -> float:
        """What a round takes beside its forwards: the host's time, or in a whole round the device's own bookkeeping."""
        layout = self._layout
        draft = self._draft.config
        fits_a_graph = step.requests <= min(MOST_SEQUENCES, LOGIT_ROWS // step.query_len) and not step.prefill_rows
        if self._host.whole_round and fits_a_graph and layout.stages * layout.shards == 1:
            return on_host(self._host.whole_round, _BOOKKEEPING_STEPS_A_BLOCK if draft.draft_block else layout.depth)
        fetches_features = bool(draft.features) and layout.stages > 1
        hand_overs = int(layout.shards > 1) + int(fetches_features)
        return on_host(self._host.round, step.requests) + self._host.hand_over * hand_overs

    def tick_seconds(self, batch: float, prefill_rows: float = 0.0) -> float:
        step = self.decoding_step(batch)._replace(prefill_rows=prefill_rows)
        first, *others = self.target.stage_seconds(step)
        if batch:
            drafting = drafting_seconds(self._draft, self.workload, step.requests, self._layout.depth, prefill_rows)
            first += drafting + self._between_parts(step)
        return self._tick_of([first, *others], step, batch, 0.0)

    def _limit_of_decoding(self, batch: float) -> str:
        step = self.decoding_step(batch)
        drafting = drafting_seconds(self._draft, self.workload, step.requests, self._layout.depth, 0.0)
        return "drafting" if drafting > max(self.target.stage_seconds(step)) else super()._limit_of_decoding(batch)


class SpeculativeStages(PlainReplica):
    """SP, by Spexis's equation 2. `accuracy` is that of the drafts that are kept."""

    def __init__(
        self, workload: Workload, layout: Layout, target: Model, most_running: float, host: HostCosts, accuracy: float
    ) -> None:
        super().__init__(workload, layout, target, most_running, host)
        self._speculation = layout.stages, accuracy, layout.drop
        early = accuracy * (1 - layout.drop)  # Such a token takes one tick, and any other a tick for each stage.
        late_tokens = math.sqrt((workload.new_tokens - 1) * early * (1 - early))
        self.rounds_deviation = late_tokens * (layout.stages - 1) / layout.stages

    @property
    def decoding_ticks(self) -> float:
        return (self.workload.new_tokens - 1) / tokens_per_tick(1, *self._speculation)

    def decoding_step(self, batch: float) -> Step:
        return super().decoding_step(batch)._replace(requests=rows_per_tick(batch, *self._speculation))

    def tick_seconds(self, batch: float, prefill_rows: float = 0.0) -> float:
        """The first stage's next batch needs its own last drafts, and the last stage's tokens."""
        step = self.decoding_step(batch)._replace(prefill_rows=prefill_rows)
        first, *others = self.target.stage_seconds(step)
        hand_over = self._host.hand_over
        on_devices = self._tick_of([first + hand_over, *others], step, math.inf, hand_over * (self.stages - 1))
        return max(on_devices, 2 * on_host(self._host.step, step.requests))

    def _limit_of_decoding(self, batch: float) -> str:
        is_wasteful = tokens_per_tick(batch, *self._speculation) < 0.75 * rows_per_tick(batch, *self._speculation)
        return "rejections" if is_wasteful else super()._limit_of_decoding(max(batch, self.stages))
