"""A pool's round: NebulaSD's equation 3, with the time that its requests wait, and that their KV takes to follow."""

import math
from collections.abc import Sequence
from typing import Any

from runtime.planning.hardware import HostCosts, Model, Step
from runtime.planning.layouts import Layout
from runtime.planning.serving import Latency, Replica, Workload
from runtime.planning.splits import drafting_seconds, on_host, rounds_for
from runtime.pool.admission import MOST_DEFAULT_HOST_BYTES, RESERVED_AHEAD
from runtime.pool.tuning import MOST_DRAFT_BATCH_RATIO

_ITERATIONS = 3


def _slowest(models: Sequence[Model], workload: Workload) -> Model:
    return max(models, key=lambda model: sum(model.stage_seconds(Step(1, workload.context))))


class Pool(Replica):
    """A tick is one round of a request. All of a side's workers are taken to be as slow as its slowest."""

    def __init__(
        self,
        workload: Workload,
        layout: Layout,
        targets: Sequence[Model],
        drafts: Sequence[Model],
        host: HostCosts,
        token_bytes: int,
    ) -> None:
        """`token_bytes` is the KV of one token in both models."""
        target = _slowest(targets, workload)
        # A worker computes a batch only if all its KV fits.
        self._batch_limit = max(1, min(layout.target_batch, target.kv_tokens // (2 * math.ceil(workload.context))))
        banks = 2 * (layout.target_workers + MOST_DRAFT_BATCH_RATIO * layout.draft_workers)
        super().__init__(workload, target, banks * self._batch_limit)
        self._layout = layout
        self._host = host
        self._draft = _slowest(drafts, workload)
        self._token_bytes = token_bytes

    def options(self, batch: int) -> dict[str, Any]:
        limit = self._batch_limit
        options = {"max_num_seqs": limit, "draft_max_num_seqs": MOST_DRAFT_BATCH_RATIO * limit}
        tokens = self.workload.prompt_tokens + self.workload.new_tokens + RESERVED_AHEAD
        if (host_bytes := min(batch, self.most_running) * tokens * self._token_bytes) > MOST_DEFAULT_HOST_BYTES:
            options["host_kv_gb"] = math.ceil(host_bytes / 2**30)
        return options

    @property
    def most_others(self) -> float:
        return min(self.most_running / 2, 4 * self._batch_limit * self._layout.target_workers)

    @property
    def decoding_ticks(self) -> float:
        return rounds_for(self.workload, self._layout.depth)

    def decoding_step(self, batch: float) -> Step:
        requests = min(self._batch_limit, max(1.0, batch / self._layout.target_workers))
        return Step(requests, self.workload.context, self._layout.depth + 1, 0.0, self.workload.prompt_tokens)

    def _with_prompts(self, step: Step, rows: float) -> float:
        """A target batch's mean time, if batches have that many rows of prompts on average. A prompt comes whole."""
        chunk = min(max(rows, step.prompt_len), self.target.most_rows)
        (without,) = self.target.stage_seconds(step)
        (with_a_chunk,) = self.target.stage_seconds(step._replace(prefill_rows=chunk))
        return without + rows / chunk * (with_a_chunk - without)

    def _restored_tokens(self, model: Model, workers: int, batch: float) -> float:
        """The KV that a request's round restores, on average.

        A request comes to every worker in time, and each restores what it lacks. That is the whole context if the
        worker has evicted the request, as it must once it cannot hold them all.
        """
        workload = self.workload
        rounds = self.decoding_ticks + 1
        other_workers = (workers - 1) * -math.expm1(-rounds / workers)
        resident = other_workers * (workload.prompt_tokens + workload.new_tokens) / rounds
        evicted = max(0.0, 1 - model.kv_tokens / (batch * workload.context))
        return evicted * workload.context + (1 - evicted) * resident

    def _limits(self, batch: float, prefill_rows: float) -> dict[str, float]:
        """The least seconds of a round, by each thing that it needs. Its prompts have `prefill_rows` in all."""
        layout = self._layout
        step = self.decoding_step(batch)
        size = step.requests
        batches = batch / size  # in a round
        a_target = max(1.0, batches / layout.target_workers)
        verifying = self._with_prompts(step, prefill_rows / batches)
        restoring = self.target.copy_seconds(size * self._restored_tokens(self.target, layout.target_workers, batch))
        for_the_driver = on_host(self._host.round, size) + 2 * self._host.hand_over
        # A draft batch is whatever came back while the last one ran, so its size and the rate are found together.
        drafted = size
        for _ in range(_ITERATIONS):
            share = drafted / batch
            drafting = drafting_seconds(self._draft, self.workload, drafted, layout.depth, share * prefill_rows)
            restored = self._restored_tokens(self._draft, layout.draft_workers, batch)
            load = min(1.0, batches * drafting / layout.draft_workers / max(a_target * verifying, verifying + drafting))
            queueing = drafting / 2 * load * (batches > layout.draft_workers)
            limits = {
                "targets": a_target * verifying,
                "restores": max(
                    a_target * restoring, self._draft.copy_seconds(batch * restored) / layout.draft_workers
                ),
                "drafting": drafting / share / layout.draft_workers if drafted >= MOST_DRAFT_BATCH_RATIO * size else 0,
                "the host": batches * on_host(self._host.round, size),
                "round trips": verifying + queueing + max(drafting, restoring) + for_the_driver,
            }
            arriving = batch / max(limits.values()) * drafting / layout.draft_workers
            drafted = min(max(size, arriving), MOST_DRAFT_BATCH_RATIO * size)
        return limits

    def tick_seconds(self, batch: float, prefill_rows: float = 0.0) -> float:
        return max(self._limits(batch, prefill_rows).values())

    def _latency(self, batch: float, together: bool, at_random: bool) -> Latency:
        """A prompt waits for a target's standby batch, and goes with it. The drafter then reads it too."""
        prompt = self.workload.prompt_tokens
        chunks = math.ceil(prompt / self.target.most_rows)
        rounds = self.decoding_ticks
        tick = self.tick_seconds(batch, (batch - 1) * prompt / (rounds + chunks))
        step = self.decoding_step(batch)
        (own,) = self.target.stage_seconds(step._replace(requests=step.requests - 1, prefill_rows=prompt / chunks))
        (reading,) = self._draft.stage_seconds(Step(0, 0, 1, prompt, prompt))
        (verifying,) = self.target.stage_seconds(step)
        waiting = min(1.0, (batch - 1) / self._layout.target_workers) * max(tick - verifying, verifying / 2)
        first_token = chunks * (own + waiting)
        return Latency(first_token, first_token + reading + rounds * tick)

    def _limit_of_decoding(self, batch: float) -> str:
        limits = self._limits(batch, 0.0)
        return max(limits, key=limits.__getitem__)
