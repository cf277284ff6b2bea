"""The server's Prometheus metrics."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime.api.frontend import Frontend
from runtime.api.outputs import RequestOutput

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self.registry = registry = CollectorRegistry()  # Each server has its own, so they can share a process.
        registry.register(self)
        self.responses = Counter("outrider_http_responses", "Responses by status", ["status"], registry=registry)
        self.sequences = Gauge("outrider_sequences_in_flight", "Sequences waiting or running", registry=registry)
        histogram = partial(Histogram, buckets=_SECONDS, registry=registry)
        span = "From a prompt's arrival to its"
        self._first_token = histogram("outrider_time_to_first_token_seconds", f"{span} first token")
        self._duration = histogram("outrider_request_duration_seconds", f"{span} last token")

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        stats = self._frontend.stats()
        acceptance = stats["accepted_tokens"] / max(1, stats["verified_drafts"])
        yield GaugeMetricFamily("outrider_acceptance", "The share of verified drafts that were accepted", acceptance)
        yield GaugeMetricFamily("outrider_kv_usage", "The share of the KV cache in use", self._frontend.kv_usage)
        for name, value in stats.items():
            if name in ("busy_share", "emulated", "host_share", "host_limited"):
                yield GaugeMetricFamily(f"outrider_{name}", f"The engine's {name}", value)
            elif name != "elapsed_s":
                yield CounterMetricFamily(f"outrider_{name}", f"The engine's count of {name}", value)

    def observe(self, finished: RequestOutput) -> None:
        times = finished.metrics
        if times.first_token_time and times.finished_time:
            self._first_token.observe(times.first_token_time - times.arrival_time)
            self._duration.observe(times.finished_time - times.arrival_time)
