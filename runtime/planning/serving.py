"""A replica's latencies under a load, from the time of its ticks. A subclass says how long a tick takes.

A request lasts for some number of ticks. Most only decode, and the others carry prompts too, its own or its
neighbours'. So its latency follows from how many are of each kind, which depends on how the requests arrive.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from runtime.engine.scheduling.scheduler import SHORT_PROMPT
from runtime.planning.hardware import Model, Step

_DEVIATIONS_WIDE = 2  # Most of the requests that began together end within one deviation of their mean, either way.
_MOST_PREFILL_SHARE = 0.9  # A queue's wait is not followed beyond this share of the time in prefill.


@dataclass(frozen=True)
class Workload:
    """A typical request."""

    prompt_tokens: int
    new_tokens: int
    acceptance: float = 0.7  # the share of a draft model's tokens that the target accepts

    @property
    def context(self) -> float:
        """A request's mean length while it decodes."""
        return self.prompt_tokens + self.new_tokens / 2


class Latency(NamedTuple):
    """The seconds from a request's arrival to its first token, and to its last."""

    first_token: float
    whole: float


class Prefills(NamedTuple):
    """How the prompts that arrive during one request's life are spread over its ticks."""

    rows: float  # the rows of prompts in a tick that has any
    chunks: float  # how many such batches there are
    slow_ticks: float  # In a pipeline these are more, since each chunk holds up every stage in turn.


class Replica(ABC):
    """A `batch` is all the requests that the replica has running."""

    stages = 1
    # Requests that start together end within about this many rounds of their mean. Without speculation they keep step.
    rounds_deviation = 0.0
    # This many ticks pass between a request's end and the next one's start, since they were planned before that end.
    idle_ticks = 0

    def __init__(self, workload: Workload, target: Model, most_running: float) -> None:
        self.workload = workload
        self.target = target
        self.most_running = most_running  # the most requests for which there is KV, and room in a batch
        self._what_is_full = "KV memory"

    @property
    @abstractmethod
    def decoding_ticks(self) -> float:
        """The ticks from a request's first token to its last."""

    @abstractmethod
    def tick_seconds(self, batch: float, prefill_rows: float = 0.0) -> float: ...

    @abstractmethod
    def decoding_step(self, batch: float) -> Step:
        """A forward of the target that has no prompt in it."""

    def _limit_rows(self, rows_a_request: float) -> None:
        """Lowers `most_running` to the requests whose rows fit a forward."""
        if (fitting := max(1, self.target.most_rows // rows_a_request)) < self.most_running:
            self.most_running = fitting
            self._what_is_full = "batch limit"

    def options(self, batch: int) -> dict[str, Any]:
        """The engine's keywords that this load needs, beside the layout's own."""
        running = int(min(batch, self.most_running))
        return {"max_num_seqs": running} if running > self.target.most_requests else {}

    def _note_drift(self, rounds: float, gains: Sequence[float]) -> None:
        """Sets `rounds_deviation`, given the chance that a round gains each number of tokens from 0."""
        mean = sum(tokens * chance for tokens, chance in enumerate(gains))
        variance = sum((tokens - mean) ** 2 * chance for tokens, chance in enumerate(gains))
        self.rounds_deviation = math.sqrt(rounds * variance) / mean

    def _openings(self, at_random: bool) -> float:
        """The number of rounds, in a request's life, at which the others' prompts can arrive."""
        rounds = self.decoding_ticks / self.stages + 1
        return rounds if at_random else min(rounds, 1 + _DEVIATIONS_WIDE * self.rounds_deviation)

    def _prefills(self, batch: float, at_random: bool) -> Prefills:
        """The prompts that arrive at one opening are a burst of prefill."""
        stages = self.stages
        all_rows = batch * self.workload.prompt_tokens
        openings = self._openings(at_random)
        bursts = max(1.0, openings * -math.expm1(-batch / openings))
        burst_rows = all_rows / bursts
        budget = max(self.target.most_rows - self.decoding_step(batch).requests, SHORT_PROMPT)
        chunks_a_burst = max(burst_rows / budget, min(stages, burst_rows / SHORT_PROMPT), 1)
        chunks = bursts * (math.ceil(chunks_a_burst) if openings == 1 else chunks_a_burst)
        # A pipeline fills and drains around each run of bursts. A run goes on only if a prompt waits at every tick.
        chance_of_a_prompt = -math.expm1(-batch / openings / stages)
        runs = max(1.0, bursts * (1 - chance_of_a_prompt**stages))
        return Prefills(all_rows / chunks, chunks, chunks + runs * (stages - 1))

    def _latency(self, batch: float, at_random: bool) -> Latency:
        prefills = self._prefills(batch, at_random)
        prompt = self.workload.prompt_tokens
        own_ticks = math.ceil(prompt / prefills.rows - 1e-9) + self.stages - 1
        idle_ticks = self.idle_ticks if batch * prompt > prefills.rows + 1e-9 and batch > 1 else 0
        ticks = max(self.decoding_ticks + own_ticks + idle_ticks, prefills.chunks)
        slow_ticks = min(prefills.slow_ticks, ticks)
        prefilling = max(1.0, prefills.rows / prompt * self.stages)
        slow = self.tick_seconds(max(0.0, batch - prefilling), prefills.rows)
        quick = self.tick_seconds(batch)
        whole = slow_ticks * slow + (ticks - slow_ticks) * quick
        # An arrival meets a slow tick more often than a quick one.
        tick_on_arrival = (slow_ticks * slow**2 + (ticks - slow_ticks) * quick**2) / whole
        own = own_ticks * slow
        if not at_random:
            idling = idle_ticks * (tick_on_arrival if prefills.chunks > 2 else quick)
            return Latency(min(whole, own + idling), whole)
        # A random arrival comes halfway through that tick, and prompts then queue as in M/D/1.
        prefill_share = min(slow_ticks * max(0.0, slow - quick) / whole * (1 - 1 / batch), _MOST_PREFILL_SHARE)
        queueing = own * prefill_share / (2 * (1 - prefill_share))
        waiting = min(1.0, batch - 1) * (0.5 + self.idle_ticks) * tick_on_arrival + queueing
        return Latency(own + waiting, whole + waiting)

    def with_in_flight(self, requests: float) -> Latency:
        """The latency if that many requests are always in flight. Those without KV wait for a turn."""
        batch = min(requests, self.most_running)
        running = self._latency(batch, at_random=False)
        whole = running.whole * requests / batch
        return Latency(running.first_token + whole - running.whole, whole)

    def decoding_rate(self, requests: float) -> float:
        """The tokens a second once every prompt is in."""
        batch = min(requests, self.most_running)
        tokens = self.workload.new_tokens - 1
        return tokens and batch * tokens / (self.decoding_ticks * self.tick_seconds(batch))

    def with_random_arrivals(self, others: float) -> Latency:
        """The latency if requests arrive at random, and each finds that many others in flight on average."""
        return self._latency(1 + others, at_random=True)

    @property
    def most_others(self) -> float:
        """The greatest mean number of requests in flight, such that two deviations more than that can all run."""
        room = min(self.most_running, self.target.most_requests)
        mean = (math.sqrt(room + 1) - 1) ** 2  # Arrivals are Poisson, so this solves mean + 2 sqrt(mean) = room.
        return max(mean, 0.1)

    def bottleneck(self, requests: float) -> str:
        batch = min(requests, self.most_running)
        decoding = self.decoding_ticks * self.tick_seconds(batch)
        if batch < requests:
            return self._what_is_full
        return "prefill" if 2 * decoding < self.with_in_flight(batch).whole else self._limit_of_decoding(batch)

    def _limit_of_decoding(self, batch: float) -> str:
        step = self.decoding_step(batch)
        seconds = max(self.target.stage_seconds(step))
        if self.target.all_reduce_seconds(step) > seconds / 3:
            return "all-reduces"
        if max(self.target.stage_seconds(step._replace(context=1))) < seconds / 2:
            return "reading KV"
        twice = max(self.target.stage_seconds(step._replace(requests=2 * step.requests)))
        return "compute" if twice > 1.5 * seconds else "the weights"
