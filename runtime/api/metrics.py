"""An engine's live figures. The classes are vLLM's, and so are the names after `PREFIX`."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from runtime.api.request import Request, Sample

PREFIX = "outrider_"
_FINISH_REASONS = "stop", "length", "abort", "error"

# These are the upper bounds of the histograms' buckets, in seconds.
_BETWEEN_TOKENS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 20, 80
_OF_A_REQUEST = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 30, 60, 120, 300, 960, 3840
# Each of these counters is one of the statistics, under vLLM's name.
_OF_STATS = {
    "num_preemptions": ("preemptions", "Sequences that gave up their place"),
    "external_prefix_cache_hits": ("host_cached_tokens", "Prompt tokens restored from the host"),
    "spec_decode_num_drafts": ("rounds", "Rounds with drafts, of finished sequences"),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Drafted tokens, of finished sequences"),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Accepted drafts, of finished sequences"),
}


@dataclass
class Metric:
    name: str
    help: str
    labels: dict[str, str] = field(default_factory=dict, kw_only=True)


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # by upper bound: the count of all values up to it. The last bound is "+Inf"


class _Latencies:
    """Counts times in the buckets of one histogram."""

    def __init__(self, name: str, help: str, bounds: Sequence[float]) -> None:
        self._name = name
        self._help = help
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self._sum += seconds

    def histogram(self) -> Histogram:
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        buckets = dict(zip(bounds, accumulate(self._counts), strict=True))
        return Histogram(self._name, self._help, buckets["+Inf"], self._sum, buckets)


class LiveMetrics:
    """The engine's thread counts, and any thread may read."""

    def __init__(self, model_name: str, slowdown: float) -> None:
        self._model_name = model_name
        self._slowdown = slowdown
        self._queue = _Latencies("request_queue_time_seconds", "From a request's arrival to its start", _OF_A_REQUEST)
        self._ttft = _Latencies("time_to_first_token_seconds", "From its arrival to its first token", _OF_A_REQUEST)
        self._e2e = _Latencies("e2e_request_latency_seconds", "From its arrival to its last token", _OF_A_REQUEST)
        self._itl = _Latencies("inter_token_latency_seconds", "Between a sequence's new tokens", _BETWEEN_TOKENS)
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self._finished = dict.fromkeys(_FINISH_REASONS, 0)

    def first_token(self, sample: Sample, now: float) -> None:
        """Counts a request, of which `sample` is the first to have a token."""
        sequence = sample.sequence
        arrival = sample.request.metrics.arrival_time
        self._queue.observe(max(0.0, sequence.scheduled_at / self._slowdown - arrival))
        self._ttft.observe(now - arrival)
        self._prompt_tokens += sequence.prompt_len
        self._cached_tokens += sequence.cached_tokens or 0

    def advanced(self, sample: Sample, new_tokens: int, now: float) -> None:
        if sample.advanced_at:
            self._itl.observe(now - sample.advanced_at)
        sample.advanced_at = now
        self._generated_tokens += new_tokens

    def finished(self, request: Request, now: float) -> None:
        self._e2e.observe(now - request.metrics.arrival_time)
        for sample in request.samples:
            self._finished[str(sample.sequence.finish_reason)] += 1

    def read(self, stats: dict[str, Any], running: int, waiting: int, kv_usage: float) -> list[Metric]:
        acceptance = stats["accepted_tokens"] / max(1, stats["verified_drafts"])
        metrics: list[Metric] = [
            Gauge("num_requests_running", "Sequences that have a place in the engine", running),
            Gauge("num_requests_waiting", "Sequences that wait for one", waiting),
            Gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1", kv_usage),
            Gauge("acceptance", "The share of verified drafts that were accepted", acceptance),
            Counter("prompt_tokens", "Prompt tokens of the requests that have had a token", self._prompt_tokens),
            Counter("generation_tokens", "Generated tokens", self._generated_tokens),
            Counter("prefix_cache_queries", "Prompt tokens looked for in the prefix cache", self._prompt_tokens),
            Counter("prefix_cache_hits", "Prompt tokens found, on a device or on the host", self._cached_tokens),
            *(Counter(name, help, stats[statistic]) for name, (statistic, help) in _OF_STATS.items()),
            *(
                Counter("request_success", "Finished sequences", count, labels={"finished_reason": reason})
                for reason, count in self._finished.items()
            ),
            *(latencies.histogram() for latencies in (self._queue, self._ttft, self._itl, self._e2e)),
        ]
        for metric in metrics:
            metric.name = PREFIX + metric.name
            metric.labels["model_name"] = self._model_name
        return metrics
