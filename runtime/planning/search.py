"""Ranks some hardware's layouts for a goal: the most tokens at a concurrency, or the most requests within limits."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from runtime.engine.config.draft import auto_depth
from runtime.model.config import ModelConfig
from runtime.model.kv_cache import CacheLayout
from runtime.planning.hardware import Hardware, Model
from runtime.planning.layouts import Layout, pools, splits, why_not
from runtime.planning.pools import MOST_GUESSED_REQUESTS, AheadPool, AlternatingPool, HostStore
from runtime.planning.serving import Latency, Replica, Workload
from runtime.planning.splits import DraftingReplica, PlainReplica, SpeculativeStages
from runtime.pool.admission import RESERVED_AHEAD

MOST_DEVICES = 4096
_EXTRAPOLATED_ERROR = 0.25  # the least error of a prediction that goes beyond its profile
_LIGHTEST_LOAD = 1e-3  # the fewest requests in flight on a replica, on average, that a search tries
_BISECTIONS = 10


class Point(NamedTuple):
    """How a layout runs under one load. The times are means, in seconds."""

    concurrency: float  # the requests in flight
    requests_per_second: float
    first_token: float
    token: float  # the time between tokens


@dataclass(frozen=True)
class Goal:
    """With no `concurrency`, requests arrive at random: at `requests_per_second`, or as fast as the limits allow."""

    concurrency: int | None = None
    requests_per_second: float | None = None
    first_token: float = math.inf
    token: float = math.inf

    def excess(self, point: Point) -> float:
        """The greater of the point's two latencies, as a multiple of its limit."""
        return max(point.first_token / self.first_token, point.token / self.token)


@dataclass
class Prediction:
    layout: Layout
    point: Point  # at the goal's load; or at the most that the layout serves, if that is less
    capacity: float  # the most requests a second within the limits; at a concurrency, those that it then serves
    excess: float  # as in `Goal`
    options: dict[str, Any] = field(default_factory=dict)
    bottleneck: str = ""
    assumptions: list[str] = field(default_factory=list)
    error: float = 0.0

    @property
    def merit(self) -> float:
        """Greater is better. Rounding lets equal rates tie, and the simpler layout, found first, then stays ahead."""
        return round(self.capacity, 9) if self.excess <= 1 else -self.excess


class Adapter(NamedTuple):
    folder: str
    stages: int | None  # None if it suits any number
    accuracies: Mapping[float, float]  # the accuracy of the drafts that are kept, by the share that is dropped


def _climb(steps: Iterable[Prediction]) -> Prediction:
    """The best of a series that rises to one peak. It is followed one step past that, or until a step does not fit."""
    best = None
    try:
        for each in steps:
            if best and each.merit <= best.merit:
                break
            best = each
    except ValueError:
        if best is None:
            raise
    assert best is not None
    return best


def _bisect(is_low: Callable[[float], bool], low: float, high: float) -> float:
    """About the greatest value that `is_low`, on a logarithmic scale."""
    if is_low(high):
        return high
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if is_low(middle) else (low, middle)
    return low


class Search:
    def __init__(
        self,
        hardware: Hardware,
        config: ModelConfig,
        workload: Workload,
        draft: ModelConfig | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        self.hardware = hardware
        self.workload = workload
        self._config = config
        self._draft = draft
        self._adapter = adapter
        reserved = workload.prompt_tokens + workload.new_tokens + RESERVED_AHEAD
        self._host_request_bytes = sum(
            CacheLayout(model, 1).request_bytes(reserved) for model in (config, draft) if model
        )
        self._replica = functools.cache(self._new_replica)
        self._kv_tokens_of = functools.cache(self._count_kv_tokens)

    def _count_kv_tokens(self, length: int) -> float:
        """What a request of that length takes of a cache, with its windows and its recurrent state."""
        layout = CacheLayout(self._config, 1)
        return layout.request_bytes(length) / layout.token_bytes

    def _most_running(self, target: Model) -> float:
        workload = self.workload
        if target.kv_tokens < self._kv_tokens_of(workload.prompt_tokens + workload.new_tokens):
            raise ValueError("one request does not fit")
        return target.kv_tokens // self._kv_tokens_of(math.ceil(workload.context))

    def _new_replica(self, layout: Layout) -> Replica:
        """The replica on the devices that `layout` lists. Raises ValueError if a request does not fit them."""
        hardware = self.hardware
        if layout.draft_workers:
            target = hardware.target(layout, layout.devices[-layout.shards :])
            draft = hardware.draft(layout, layout.devices[0])
            for model in (target, draft):
                self._most_running(model)  # This refuses a worker that has no room for one request.
            store = HostStore(hardware.host_bytes // layout.replicas, self._host_request_bytes)
            pool = AheadPool if layout.ahead else AlternatingPool
            return pool(self.workload, layout, target, draft, hardware.host, store)
        target = hardware.target(layout, layout.devices)
        basics = self.workload, layout, target, self._most_running(target), hardware.host
        if layout.draft_model:
            return DraftingReplica(*basics, hardware.draft(layout, layout.devices[0]))
        if layout.adapter and self._adapter:
            return SpeculativeStages(*basics, self._adapter.accuracies[layout.drop])
        return PlainReplica(*basics)

    def replicas(self, layout: Layout) -> dict[Replica, int]:
        """How many replicas there are of each kind, the fastest first."""
        kinds = Counter(layout.devices_by_replica())
        return {self._replica(layout._replace(devices=own)): count for own, count in kinds.items()}

    def _point(self, loads: Iterable[tuple[float, Latency]]) -> Point:
        """Adds up replicas, each with its requests in flight, by Little's law."""
        concurrency = rate = first_tokens = 0.0
        for in_flight, latency in loads:
            concurrency += in_flight
            rate += in_flight / latency.whole
            first_tokens += in_flight / latency.whole * latency.first_token
        if self.workload.new_tokens == 1:
            return Point(concurrency, rate, concurrency / rate, 0.0)
        decoding = (concurrency - first_tokens) / rate
        return Point(concurrency, rate, first_tokens / rate, max(0.0, decoding) / (self.workload.new_tokens - 1))

    def _loads(self, layout: Layout, concurrency: int) -> Counter[tuple[Replica, int]]:
        """How many replicas of each kind have each number of requests. Idle ones are left out."""
        each, more = divmod(concurrency, layout.replicas)
        loads: Counter[tuple[Replica, int]] = Counter()
        for replica, count in self.replicas(layout).items():
            loads[replica, each + 1] = fuller = min(count, more)
            loads[replica, each] = count - fuller if each else 0
            more -= fuller
        return +loads  # The unary plus drops the counts of 0.

    def with_in_flight(self, layout: Layout, concurrency: int) -> Point:
        loads = self._loads(layout, concurrency).items()
        return self._point((count * own, one.with_in_flight(own)) for (one, own), count in loads)

    def decoding_rate(self, layout: Layout, concurrency: int) -> float:
        """The tokens a second once every prompt is in."""
        return sum(count * one.decoding_rate(own) for (one, own), count in self._loads(layout, concurrency).items())

    def _with_random_arrivals(self, replicas: Mapping[Replica, int], others: float) -> Point:
        """The router keeps about as many requests on each replica."""
        return self._point((count * others, one.with_random_arrivals(others)) for one, count in replicas.items())

    def _predict(self, layout: Layout, goal: Goal) -> Prediction:
        if goal.concurrency:
            point = self.with_in_flight(layout, goal.concurrency)
            return Prediction(layout, point, point.requests_per_second, goal.excess(point))
        replicas = self.replicas(layout)
        at = functools.cache(functools.partial(self._with_random_arrivals, replicas))
        if (excess := goal.excess(lightest := at(_LIGHTEST_LOAD))) > 1:
            return Prediction(layout, lightest, 0.0, excess)
        heaviest = min(replica.most_others for replica in replicas)
        point = at(_bisect(lambda others: goal.excess(at(others)) <= 1, _LIGHTEST_LOAD, heaviest))
        return Prediction(layout, point, point.requests_per_second, goal.excess(point))

    def _at_the_rate(self, best: Prediction, rate: float) -> Point:
        """The layout's point at a rate of arrivals that is within its capacity."""
        at = functools.partial(self._with_random_arrivals, self.replicas(best.layout))
        heaviest = best.point.concurrency / best.layout.replicas
        point = at(_bisect(lambda others: at(others).requests_per_second <= rate, _LIGHTEST_LOAD, heaviest))
        in_flight = point.concurrency * rate / point.requests_per_second
        return point._replace(concurrency=in_flight, requests_per_second=rate)

    def _target_batches(self, layout: Layout, goal: Goal) -> Sequence[int]:
        """A pool's target has one batch, or two, of which one is drafted while the other is verified."""
        if not goal.concurrency:
            return [8, 32, 128]
        each = goal.concurrency / (layout.replicas * layout.target_workers)
        return sorted({math.ceil(each / 2), math.ceil(each)})

    def tuned(self, layout: Layout, goal: Goal) -> Prediction:
        """The layout at its best depth, drop ratio and batch limit. A pool drafts ahead if that is faster."""
        if layout.drop and self._adapter:
            return _climb(self._predict(layout._replace(drop=drop), goal) for drop in self._adapter.accuracies if drop)
        if not layout.draft_model:
            return self._predict(layout, goal)

        assert self._draft is not None
        depths = range(1, auto_depth(self._draft) + 1)

        def at_its_best_depth(layout: Layout) -> Prediction:
            return _climb(self._predict(layout._replace(depth=depth), goal) for depth in depths)

        if not layout.draft_workers:
            return at_its_best_depth(layout)
        batches = self._target_batches(layout, goal)
        candidates = [_climb(at_its_best_depth(layout._replace(target_batch=batch)) for batch in batches)]
        is_light = (goal.concurrency or 0) <= layout.replicas * layout.draft_workers * MOST_GUESSED_REQUESTS
        if is_light and not self._draft.features:
            candidates.append(at_its_best_depth(layout._replace(ahead=True)))
        return max(candidates, key=lambda each: each.merit)

    def _completed(self, best: Prediction, goal: Goal) -> Prediction:
        """Adds what is needed only for a layout's best settings."""
        layout = best.layout
        if not goal.concurrency and goal.requests_per_second and goal.requests_per_second < best.capacity:
            best.point = self._at_the_rate(best, goal.requests_per_second)
        *_, replica = self.replicas(layout)
        batch = max(1, math.ceil(best.point.concurrency / layout.replicas))
        best.options = layout.options | replica.options(batch)
        best.bottleneck = replica.bottleneck(batch)
        step = replica.decoding_step(min(batch, replica.most_running))
        best.assumptions = [*replica.target.assumptions, *self.hardware.doubts(layout, step.requests * step.query_len)]
        best.error = max(replica.target.error, _EXTRAPOLATED_ERROR if best.assumptions else 0)
        return best

    def _variants(self, devices: Sequence[str]) -> Iterator[Layout]:
        """Each split plainly, with a draft model and with an adapter; then the pools."""
        adapter = self._adapter
        for layout in splits(devices):
            yield layout
            if adapter and layout.stages > 1 and adapter.stages in (None, layout.stages):
                # The first ratio drops nothing. The second stands for all the others, among which `tuned` chooses.
                for drop in list(adapter.accuracies)[:2]:
                    yield layout._replace(adapter=adapter.folder, drop=drop)
            if self._draft:
                yield layout._replace(draft_model=self._draft.name)
        if self._draft:
            yield from (layout._replace(draft_model=self._draft.name) for layout in pools(devices))

    def _ranked(self, layouts: Iterable[Layout], goal: Goal, left_out: dict[str, str]) -> list[Prediction]:
        found = []
        for layout in layouts:
            if not (reason := why_not(self._config, layout)):
                try:
                    found.append(self.tuned(layout, goal))
                except ValueError:
                    reason = f"the model and one request do not fit {len(layout.devices) // layout.replicas} device(s)"
            if reason and not (layout.draft_model or layout.adapter):
                left_out[layout.split_name or "plain decoding"] = reason
        return sorted(found, key=lambda each: -each.merit)

    def rank(self, goal: Goal) -> tuple[list[Prediction], dict[str, str]]:
        """Returns every layout that can run, best first, and why each other split cannot.

        Of mixed cards, each kind is also tried by itself, since a slow card can hold the others back. So is a number
        that leaves a few cards idle, where the whole number cannot be divided into the usual shards.
        """
        devices = self.hardware.devices
        of_a_kind = (
            (kind,) * (count - count % size) for kind, count in Counter(devices).items() for size in (1, 2, 4, 8)
        )
        groups = dict.fromkeys(filter(None, [tuple(devices), *of_a_kind]))
        layouts = [*self.hardware.further_layouts(), *(layout for group in groups for layout in self._variants(group))]
        left_out: dict[str, str] = {}
        ranking = [self._completed(each, goal) for each in self._ranked(layouts, goal, left_out)]
        for each in ranking:
            left_out.pop(each.layout.split_name or "plain decoding", None)
        return ranking, left_out

    def fewest_devices(self, kind: str, goal: Goal, largest_replica: int) -> Prediction | None:
        """The layout that serves the goal's arrivals within its limits on the fewest devices of one kind."""
        rate = goal.requests_per_second
        assert rate is not None
        goal = replace(goal, concurrency=None)
        fewest = None
        for size in range(1, largest_replica + 1):
            if fewest and size >= len(fewest.devices):
                break
            lone = (layout for layout in self._variants([kind] * size) if layout.replicas == 1)
            for best in self._ranked(lone, goal, {})[:1]:
                replicas = math.ceil(rate / best.capacity) if best.capacity else 0
                if 0 < replicas * size <= MOST_DEVICES and (fewest is None or replicas * size < len(fewest.devices)):
                    fewest = best.layout._replace(devices=(kind,) * (replicas * size), replicas=replicas)
        return fewest and self._completed(self._predict(fewest, goal), goal)
