"""Discrete events that drive the production planner, with a profile in place of the workers."""

import heapq
import itertools
import random
import time
from collections import abc
from dataclasses import dataclass

from bench.pool_profile import PoolProfile
from runtime.costs import CostCurve
from runtime.model.chunk import Proposal, SampledTokens
from runtime.paged_kv.block_pool import blocks_for
from runtime.paged_kv.extents import Extents
from runtime.paged_kv.groups import CacheGroup
from runtime.paged_kv.manager import CacheGroups, KVCacheManager
from runtime.pool.planner import Planner
from runtime.pool.policies import make_policy
from runtime.pool.state import DRAFT, TARGET, PoolBatch, PoolState, SideSpec, Transfer, Worker, share_devices
from runtime.pool.tuning import default_bounds
from runtime.sequences.sequence import Sequence

_BLOCK_SIZE = 16
_GROUPS = CacheGroups(CacheGroup(_BLOCK_SIZE))


@dataclass(frozen=True)
class Scenario:
    workers: tuple[int, int]  # draft, target
    requests: int
    batches: tuple[int, int] = (128, 32)
    policy: str = "pooled"
    depth: int = 4
    acceptance: float = 0.6  # Each draft is right with this probability.
    prompt_tokens: int = 128
    new_tokens: int = 128
    length_spread: float = 0.0  # Lengths are uniform within this share of their mean, either way.
    arrivals_per_second: float | None = None  # Poisson; None is all at once
    prefill: bool = True  # whether prompts cost anything
    ideal_copies: bool = True
    residency: bool = False
    kv_tokens: int | None = None  # of each worker; None holds every request
    window: tuple[float, float] | None = None  # the virtual seconds to measure; None is the whole run
    driver_seconds: float = 0.0  # the driver's time for a request's round; it takes one batch's results at a time
    seed: int = 0

    @property
    def keeps_kv(self) -> bool:
        return self.residency or self.policy != "pooled"  # The baselines never move a request.


@dataclass
class Outcome:
    rounds_per_second: float
    tokens_per_second: float
    utilisation: float  # time-weighted activity over all devices (equation C.1)
    service: float  # the share of their time that live requests spend in a computing batch
    mean_batch: list[float]  # by side
    kv_wait: list[float]  # exposed seconds a batch, by side
    h2d_bytes: int
    planning_seconds: float  # real time in the planner's `plan`, a batch


def _spec_and_workers(profile: PoolProfile, scenario: Scenario, side: int) -> tuple[SideSpec, list[Worker]]:
    longest = int((scenario.prompt_tokens + scenario.new_tokens) * (1 + scenario.length_spread)) + 2
    blocks_each = blocks_for(longest, _BLOCK_SIZE)
    costs = [each.costs() for each in profile.sides]
    intervals, slacks = default_bounds(costs, (scenario.batches[TARGET],) * 2, scenario.depth)
    measured = profile.sides[side]
    if scenario.ideal_copies:
        costs[side].copy = CostCurve([(0, 0.0)])
    spec = SideSpec(
        costs=costs[side],
        token_bytes=measured.token_bytes,
        context=longest,
        host=Extents(scenario.requests * blocks_each, _GROUPS),
        max_batch=scenario.batches[side],
        service_interval=intervals[side],
        slack=slacks[side],
    )
    if scenario.kv_tokens:
        blocks = max(scenario.kv_tokens, longest + _BLOCK_SIZE) // _BLOCK_SIZE
    else:
        held_requests = scenario.requests if scenario.keeps_kv else min(scenario.requests, 2 * spec.max_batch)
        blocks = held_requests * blocks_each
    pools = (KVCacheManager(blocks, _GROUPS, False) for _ in range(scenario.workers[side]))
    return spec, [Worker(side, index, pool) for index, pool in enumerate(pools)]


def _planner_for(profile: PoolProfile, scenario: Scenario) -> Planner:
    specs, workers = zip(*(_spec_and_workers(profile, scenario, side) for side in (DRAFT, TARGET)), strict=True)
    if scenario.policy == "colocated":
        share_devices(list(workers))
    max_tokens = 8192 if scenario.prefill else 2**30
    state = PoolState(specs, workers, max_tokens, scenario.depth, scenario.keeps_kv)
    planner = Planner(state, make_policy(scenario.policy))
    planner.speculator.looks_up = False  # The made-up tokens repeat.
    return planner


class Simulation:
    def __init__(self, profile: PoolProfile, scenario: Scenario) -> None:
        self._scenario, self._draw = scenario, random.Random(scenario.seed)
        self._activity = [CostCurve(side.activity) for side in profile.sides]
        self.planner = _planner_for(profile, scenario)
        self._events: list[tuple[float, int, Sequence | PoolBatch | Transfer]] = []
        self._order = itertools.count()
        self._free_at: dict[object, float] = {}  # of the driver, each worker, and each direction of its link
        self._with_driver: set[PoolBatch] = set()
        self._busy = self._served = self._lived = self._rounds = self._tokens = 0.0
        self._batches, self._batched = [0, 0], [0, 0]

    def _length(self, mean: int) -> int:
        return max(1, round(mean * (1 + self._scenario.length_spread * self._draw.uniform(-1, 1))))

    def _in_window(self, start: float, end: float) -> float:
        low, high = self._scenario.window or (start, end)
        return max(0.0, min(end, high) - max(start, low))

    def _occupy(self, resource: object, now: float, seconds: float, event: PoolBatch | Transfer) -> float:
        start = max(now, self._free_at.get(resource, 0.0))
        self._free_at[resource] = start + seconds
        heapq.heappush(self._events, (round(start + seconds, 9), next(self._order), event))
        return start

    def _begin(self, batch: PoolBatch, now: float) -> None:
        side = batch.worker.side
        size = len(batch.items)
        seconds = batch.predicted_seconds
        cost = self.planner.state.specs[side].costs.forward
        depth = self._scenario.depth
        if not self._scenario.prefill:
            decoding = sum(
                item.end - max(item.start, item.request.sequence.prompt_len) for item in batch.items.values()
            )
            verifying = cost(decoding) if decoding else 0.0
            seconds = depth * cost(size) if side == DRAFT else verifying
            batch.predicted_seconds = seconds
        start = self._occupy(batch.worker, now, seconds, batch)
        self.planner.started(batch, start)
        counted = self._in_window(start, start + seconds)
        self._busy += counted * min(1.0, self._activity[side](size))
        self._served += counted * size
        self._batches[side] += 1
        self._batched[side] += size
        if side == TARGET and seconds:  # A batch on the window's edge counts in part.
            rounds = sum(item.start >= item.request.sequence.prompt_len for item in batch.items.values())
            self._rounds += rounds * counted / seconds

    def _complete(self, batch: PoolBatch, now: float) -> None:
        """Gives the planner a batch's scripted results. Every draft is token 0."""
        items, acceptance = batch.items.values(), self._scenario.acceptance
        if batch.worker.side == DRAFT:
            self.planner.drafted(batch, [Proposal([0] * item.depth, [acceptance] * item.depth) for item in items], now)
            return
        self.planner.verified(batch, [self._scripted_draws(item.chunk.sampled) for item in items], now)

    def _scripted_draws(self, count: int) -> SampledTokens:
        """Every draft is token 0, so a draw of 1 rejects it."""
        return SampledTokens([int(self._draw.random() >= self._scenario.acceptance) for _ in range(count)])

    def _apply(self, event: Sequence | PoolBatch | Transfer, now: float) -> None:
        if isinstance(event, Sequence):
            self.planner.add(event)
        elif isinstance(event, Transfer):
            self.planner.copied(event)
        elif self._scenario.driver_seconds and event not in self._with_driver:
            self._with_driver.add(event)
            self._occupy("driver", now, len(event.items) * self._scenario.driver_seconds / 2, event)
        else:
            self._with_driver.discard(event)
            before = sum(request.sequence.committed for request in event.items)
            self._complete(event, now)
            low, high = self._scenario.window or (-1.0, now)
            if low < now <= high:
                self._tokens += sum(request.sequence.committed for request in event.items) - before

    def _schedule_arrivals(self) -> None:
        scenario = self._scenario
        arrivals = [0.0] * scenario.requests
        if rate := scenario.arrivals_per_second:
            arrivals = list(itertools.accumulate(self._draw.expovariate(rate) for _ in arrivals))
        for arrival in arrivals:
            prompt = self._length(scenario.prompt_tokens)
            sequence = Sequence([0] * prompt, prompt + self._length(scenario.new_tokens))
            heapq.heappush(self._events, (arrival, next(self._order), sequence))

    def _carry_out(self, command: PoolBatch | Transfer, now: float) -> None:
        if isinstance(command, PoolBatch):
            self._begin(command, now)
            return
        worker = command.batch.worker
        seconds = self.planner.state.specs[worker.side].costs.copy(command.tokens)
        self._occupy((worker, command.to_host), now, seconds, command)

    def run(self) -> Outcome:
        planner, window = self.planner, self._scenario.window
        self._schedule_arrivals()
        now = planning_seconds = 0.0
        while self._events and not (window and now > window[1]):
            live_requests = len(planner.requests) + len(planner.waiting)
            self._lived += live_requests * self._in_window(now, self._events[0][0])
            now = self._events[0][0]
            while self._events and self._events[0][0] == now:  # One plan follows all the events of an instant.
                self._apply(heapq.heappop(self._events)[2], now)
            started = time.perf_counter()
            commands = planner.plan(now)
            planning_seconds += time.perf_counter() - started
            for command in commands:
                self._carry_out(command, now)
        return self._outcome(self._in_window(0.0, now) or 1.0, planning_seconds)

    def _outcome(self, seconds: float, planning_seconds: float) -> Outcome:
        def per_batch(by_side: abc.Sequence[float]) -> list[float]:
            return [total / max(count, 1) for total, count in zip(by_side, self._batches, strict=True)]

        scenario = self._scenario
        devices = scenario.workers[TARGET] if scenario.policy == "colocated" else sum(scenario.workers)
        return Outcome(
            rounds_per_second=self._rounds / seconds,
            tokens_per_second=self._tokens / seconds,
            utilisation=self._busy / seconds / devices,
            service=self._served / (self._lived or 1.0),
            mean_batch=per_batch(self._batched),
            kv_wait=per_batch(self.planner.exposed_kv_wait),
            h2d_bytes=self.planner.stats.h2d_bytes,
            planning_seconds=planning_seconds / max(sum(self._batches), 1),
        )
