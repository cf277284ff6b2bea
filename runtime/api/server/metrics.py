"""The server's Prometheus metrics: the engine's live figures and statistics, and its own."""

from collections.abc import Iterator
from itertools import groupby

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from runtime.api import metrics as live
from runtime.api.frontend import Frontend
from runtime.api.metrics import PREFIX

_GAUGES = "busy_share", "emulated", "host_share", "host_limited"  # The other statistics only ever rise.


def _family_of(metrics: list[live.Metric], model_name: str) -> Metric:
    """Joins the metrics of one name, which differ in their labels. `model_name` is the name that is served."""
    first = metrics[0]
    kinds = {live.Counter: CounterMetricFamily, live.Gauge: GaugeMetricFamily, live.Histogram: HistogramMetricFamily}
    family = kinds[type(first)](first.name, first.help, labels=list(first.labels))
    for metric in metrics:
        labels = list((metric.labels | {"model_name": model_name}).values())
        if isinstance(metric, live.Histogram):
            family.add_metric(labels, list(metric.buckets.items()), metric.sum)
        elif isinstance(metric, live.Counter | live.Gauge):
            family.add_metric(labels, metric.value)
    return family


class Metrics(Collector):
    def __init__(self, frontend: Frontend, model_name: str) -> None:
        self._frontend = frontend
        self._model_name = model_name
        self.registry = registry = CollectorRegistry()  # Each server has its own, so they can share a process.
        registry.register(self)
        self.responses = Counter(f"{PREFIX}http_responses", "Responses by status", ["status"], registry=registry)
        self.sequences = Gauge(f"{PREFIX}sequences_in_flight", "Sequences waiting or running", registry=registry)

    def collect(self) -> Iterator[Metric]:
        metrics = self._frontend.metrics()
        for _, of_one_name in groupby(metrics, lambda metric: metric.name):
            yield _family_of(list(of_one_name), self._model_name)
        yield GaugeMetricFamily(f"{PREFIX}kv_usage", "The share of the KV cache in use", self._frontend.kv_usage)
        left_out = {"elapsed_s", *(metric.name.removeprefix(PREFIX) for metric in metrics)}
        for name, value in self._frontend.stats().items():
            if name in _GAUGES:
                yield GaugeMetricFamily(PREFIX + name, f"The engine's {name}", value)
            elif name not in left_out:
                yield CounterMetricFamily(PREFIX + name, f"The engine's count of {name}", value)
