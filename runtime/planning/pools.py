"""A pool's round: NebulaSD's equation 3 where drafting and verifying alternate, and the slower of the two otherwise."""

import functools
import math
from abc import abstractmethod
from typing import Any, NamedTuple

from runtime.costs import BLOCK_READING_SHARE
from runtime.executor.memory import GB
from runtime.planning.hardware import HostCosts, Model, Step
from runtime.planning.layouts import Layout
from runtime.planning.serving import Latency, Replica, Workload
from runtime.planning.splits import drafting_seconds, gains_of_a_round, on_host, rounds_for
from runtime.pool.admission import default_host_bytes
from runtime.pool.tuning import MOST_DRAFT_BATCH_RATIO
from runtime.speculation.depth import tokens_per_round
from runtime.speculation.guesses import GUESS_COUNTS, MOST_BRANCHES, share_with_drafts, tokens_per_round_ahead

MOST_GUESSED_REQUESTS = MOST_BRANCHES // GUESS_COUNTS[0]  # by one draft worker
_ITERATIONS = 3
_GUESSING_FORWARDS = 0.2  # Ranking the guesses and copying their blocks take about this share of a forward.
_EXPOSED_SHARE = 0.5  # A bank comes free only as its last batch ends, so this share of a restore is not hidden.


class HostStore(NamedTuple):
    free_bytes: int  # the pool's share of its machine's memory
    request_bytes: int  # a request's KV in both models

    @property
    def most_requests(self) -> int:
        return self.free_bytes // GB * GB // self.request_bytes


class Pool(Replica):
    """A tick is one round of a request."""

    def __init__(
        self,
        workload: Workload,
        layout: Layout,
        target: Model,
        draft: Model,
        host: HostCosts,
        store: HostStore,
    ) -> None:
        if not store.most_requests:
            raise ValueError("one request does not fit the host")
        fitting = target.kv_tokens // (2 * math.ceil(workload.context))  # A worker holds two batches.
        self._batch_limit = max(1, min(layout.target_batch or target.most_requests, fitting))
        banks = 2 * (layout.target_workers + MOST_DRAFT_BATCH_RATIO * layout.draft_workers)
        super().__init__(workload, target, min(banks * self._batch_limit, store.most_requests))
        self._layout = layout
        self._host = host
        self._draft = draft
        self._store = store
        self._note_drift(rounds_for(workload, layout.depth), gains_of_a_round(workload.acceptance, layout.depth))

    def options(self, batch: int) -> dict[str, Any]:
        needed = min(batch, self.most_running) * self._store.request_bytes
        return {"host_kv_gb": math.ceil(needed / GB)} if needed > default_host_bytes(self._store.free_bytes) else {}

    def _with_prompts(self, step: Step, rows: float) -> float:
        """A target batch's mean time, if batches have that many rows of prompts on average. A prompt comes whole."""
        (without,) = self.target.stage_seconds(step)
        if not rows:
            return without
        chunk = min(max(rows, step.prompt_len), self.target.most_rows)
        (with_a_chunk,) = self.target.stage_seconds(step._replace(prefill_rows=chunk))
        return without + rows / chunk * (with_a_chunk - without)

    @abstractmethod
    def _limits(self, batch: float, prefill_rows: float) -> dict[str, float]:
        """The least seconds of a round, by each thing that it needs. Its prompts have `prefill_rows` in all."""

    def _rounds(self, batch: float) -> float:
        """The rounds of a request. They depend on the batch only if the pool drafts ahead."""
        return self.decoding_ticks

    @property
    def decoding_ticks(self) -> float:
        return rounds_for(self.workload, self._layout.depth)

    def tick_seconds(self, batch: float, prefill_rows: float = 0.0) -> float:
        return max(self._limits(batch, prefill_rows).values())

    def decoding_rate(self, requests: float) -> float:
        batch = min(requests, self.most_running)
        return super().decoding_rate(requests) * self.decoding_ticks / (self._rounds(batch) or 1)

    def _limit_of_decoding(self, batch: float) -> str:
        limits = self._limits(batch, 0.0)
        return max(limits, key=limits.__getitem__)

    def _latency(self, batch: float, at_random: bool) -> Latency:
        """A prompt waits about a round for a target's standby batch. The others' prompts slow some rounds."""
        prompt = self.workload.prompt_tokens
        chunks = math.ceil(prompt / self.target.most_rows)
        rounds = self._rounds(batch)
        others = batch - 1
        openings = self._openings(at_random)
        slow_rounds = min(rounds, openings * -math.expm1(-others / openings))
        quick = self.tick_seconds(batch)
        slow = self.tick_seconds(batch, others * prompt / slow_rounds) if slow_rounds else quick
        decoding = slow_rounds * slow + (rounds - slow_rounds) * quick
        step = self.decoding_step(batch)
        (own,) = self.target.stage_seconds(step._replace(requests=step.requests - 1, prefill_rows=prompt / chunks))
        rows_read = prompt * (BLOCK_READING_SHARE if self._draft.config.draft_block else 1)
        (reading,) = self._draft.stage_seconds(Step(0, 0, 1, rows_read, prompt))
        round_on_arrival = decoding / rounds if at_random and rounds else slow
        first_token = chunks * (own + min(1.0, others / self._layout.target_workers) * round_on_arrival)
        whole = first_token + decoding + (0 if self._layout.ahead else reading)
        # However short the answers, the targets must prefill every prompt in flight within that time.
        (full_batch,) = self.target.stage_seconds(Step(0, 0, 1, self.target.most_rows, prompt))
        prefilling = batch * prompt / self.target.most_rows * full_batch / self._layout.target_workers
        queueing = max(0.0, prefilling - whole)
        return Latency(first_token + queueing, whole + queueing)


class AlternatingPool(Pool):
    def options(self, batch: int) -> dict[str, Any]:
        limit = self._batch_limit
        return {"max_num_seqs": limit, "draft_max_num_seqs": MOST_DRAFT_BATCH_RATIO * limit} | super().options(batch)

    @property
    def most_others(self) -> float:
        return min(self.most_running / 2, 4 * self._batch_limit * self._layout.target_workers)

    def decoding_step(self, batch: float) -> Step:
        requests = min(self._batch_limit, max(1.0, batch / self._layout.target_workers))
        return Step(requests, self.workload.context, self._layout.depth + 1, 0.0, self.workload.prompt_tokens)

    def _restored_tokens(self, model: Model, workers: int, batch: float) -> float:
        """The KV that a request's round restores, on average.

        A request comes to every worker in time, and each restores what it lacks. That is the whole context if the
        worker has evicted the request, as it must once it cannot hold them all.
        """
        workload = self.workload
        rounds = self.decoding_ticks + 1
        other_workers = (min(workers, batch) - 1) * -math.expm1(-rounds / workers)
        resident = other_workers * (workload.prompt_tokens + workload.new_tokens) / rounds
        evicted = max(0.0, 1 - model.kv_tokens / (batch * workload.context))
        return evicted * workload.context + (1 - evicted) * resident

    def _in_fragments(self, requests: float, prefill_rows: float) -> float:
        """A target's seconds for a round of its requests, in one more batch than they need; or 0 for a draft model.

        A target runs whatever is ready, so its batches break up. A draft model is slow enough to gather them again.
        """
        if not self._draft.config.features or requests <= 1:
            return 0.0
        batches = min(requests, max(2, requests / self._batch_limit + 1))
        step = self.decoding_step(requests)._replace(requests=requests / batches)
        return batches * (self._with_prompts(step, prefill_rows / batches) + self._host.hand_over)

    def _limits(self, batch: float, prefill_rows: float) -> dict[str, float]:
        layout = self._layout
        drafts, targets = layout.draft_workers, layout.target_workers
        step = self.decoding_step(batch)
        size = step.requests
        batches = batch / size  # the target batches of a round
        per_target = max(1.0, batches / targets)
        in_fragments = self._in_fragments(batch / targets, prefill_rows / targets)
        restored = self._restored_tokens(self.target, targets, batch)
        restoring = self.target.copy_seconds(size * restored) if restored else 0.0
        verifying = self._with_prompts(step, prefill_rows / batches) + _EXPOSED_SHARE * restoring
        restoring_drafts = self._draft.copy_seconds(batch * self._restored_tokens(self._draft, drafts, batch)) / drafts
        for_the_driver = on_host(self._host.round, size) + 2 * self._host.hand_over
        if self._draft.config.features:  # A head waits for the write-back, which brings its features.
            for_the_driver += 2 * self._host.hand_over + self.target.copy_seconds(size * step.query_len)
        # A draft batch is whatever came back while the last one ran, so its size and the rate are found together.
        drafted = size
        for _ in range(_ITERATIONS):
            share = drafted / batch
            drafting = drafting_seconds(self._draft, self.workload, drafted, layout.depth, share * prefill_rows)
            load = min(1.0, batches * drafting / drafts / max(per_target * verifying, verifying + drafting))
            queueing = drafting / 2 * load if batches > drafts else 0.0
            limits = {
                "targets": max(per_target * verifying, in_fragments),
                "restores": max(per_target * restoring, restoring_drafts),
                "drafting": drafting / share / drafts if drafted >= MOST_DRAFT_BATCH_RATIO * size else 0,
                "the host": batches * on_host(self._host.round, size),
                "round trips": verifying + queueing + drafting + for_the_driver,
            }
            arriving = batch / max(limits.values()) * drafting / drafts
            drafted = min(max(size, arriving), MOST_DRAFT_BATCH_RATIO * size)
        return limits


class AheadPool(Pool):
    """Each request stays on its target, and the targets keep step with the draft worker that they share."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        layout = self._layout
        in_one_round = self._batch_limit * layout.target_workers, MOST_GUESSED_REQUESTS * layout.draft_workers
        self.most_running = min(self.most_running, *in_one_round)
        self._guesses = functools.cache(self._best_guesses)

    def options(self, batch: int) -> dict[str, Any]:
        is_short_of_kv = self._batch_limit < self.target.most_requests
        return ({"max_num_seqs": self._batch_limit} if is_short_of_kv else {}) | super().options(batch)

    @property
    def most_others(self) -> float:
        return self.most_running / 2

    def _step(self, batch: float, guesses: int) -> Step:
        workload = self.workload
        depth = self._layout.depth
        query_len = 1 + depth * share_with_drafts(workload.acceptance, depth, guesses)
        requests = math.ceil(batch / self._layout.target_workers)
        return Step(requests, workload.context, query_len, 0.0, workload.prompt_tokens)

    def _limits_at(self, batch: float, prefill_rows: float, guesses: int) -> dict[str, float]:
        layout = self._layout
        step = self._step(batch, guesses)
        # The batches of several targets reach one draft worker together, and it waits for the slowest.
        guessing = math.ceil(batch / layout.draft_workers)
        with_prompts = min(layout.target_workers, max(1.0, prefill_rows / step.prompt_len))
        draft_step = step._replace(requests=guessing, prefill_rows=prefill_rows * guessing / batch)
        (reading,) = self._draft.stage_seconds(draft_step)
        (branching,) = self._draft.stage_seconds(Step(min(guessing * guesses, MOST_BRANCHES), step.context))
        for_the_driver = on_host(self._host.round, guessing) + self._host.hand_over
        return {
            "targets": self._with_prompts(step, prefill_rows / with_prompts) + self._host.hand_over / 2,
            "drafting": reading + (layout.depth + _GUESSING_FORWARDS) * branching + for_the_driver,
        }

    def _best_guesses(self, batch: int) -> int:
        """The number of guesses for each request that the engine's own tuner will choose."""

        def token_seconds(guesses: int) -> float:
            tokens = tokens_per_round_ahead(self.workload.acceptance, self._layout.depth, guesses)
            return max(self._limits_at(batch, 0.0, guesses).values()) / tokens

        affordable = max(GUESS_COUNTS[0], MOST_BRANCHES * self._layout.draft_workers // batch)
        return min((count for count in GUESS_COUNTS if count <= affordable), key=token_seconds)

    def _rounds(self, batch: float) -> float:
        acceptance, depth = self.workload.acceptance, self._layout.depth
        gained = tokens_per_round_ahead(acceptance, depth, self._guesses(math.ceil(batch)))
        return self.decoding_ticks * tokens_per_round(acceptance, depth) / gained

    def decoding_step(self, batch: float) -> Step:
        return self._step(batch, self._guesses(math.ceil(batch)))

    def _limits(self, batch: float, prefill_rows: float) -> dict[str, float]:
        return self._limits_at(batch, prefill_rows, self._guesses(math.ceil(batch)))
