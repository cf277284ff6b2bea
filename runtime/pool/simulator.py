"""Discrete events that drive the production planner, with a profile in place of the workers."""

import heapq
import itertools
import random
import time
from collections.abc import Sequence as Items
from dataclasses import dataclass

from runtime.curves import CostCurve
from runtime.engine.judge import Judge
from runtime.engine.sequence import Sequence
from runtime.model.chunk import Drafts, Draws
from runtime.paged_kv.block_pool import BlockPool, blocks_for
from runtime.paged_kv.extents import Extents
from runtime.pool.planner import Planner
from runtime.pool.policies import make_policy
from runtime.pool.profile import PoolProfile, default_bounds
from runtime.pool.state import DRAFT, TARGET, Batch, StageSpec, Transfer, Worker, share_devices

_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Scenario:
    workers: tuple[int, int]  # draft, target
    requests: int
    batches: tuple[int, int] = (128, 32)
    policy: str = "pooled"
    depth: int = 4
    acceptance: float = 0.6  # scripted: each draft is right with this probability
    prompt_tokens: int = 128
    new_tokens: int = 128
    length_spread: float = 0.0  # lengths are uniform within this share either side
    arrivals_per_second: float | None = None  # Poisson; None is all at once
    prefill: bool = True  # without it, prompts cost nothing
    ideal_copies: bool = True
    residency: bool = False
    kv_tokens: int | None = None  # of each worker; None holds every request
    window: tuple[float, float] | None = None  # the virtual seconds to measure; None is the whole run
    driver_seconds: float = 0.0  # for a request's round. The driver takes one batch's results at a time
    seed: int = 0


@dataclass
class Outcome:
    rounds_per_second: float
    tokens_per_second: float
    utilisation: float  # time-weighted activity over all devices (equation C.1)
    service: float  # the share of their time that live requests spend in a computing batch
    mean_batch: list[float]  # by stage
    kv_wait: list[float]  # exposed seconds a batch, by stage
    h2d_bytes: int
    planning_seconds: float  # real time in the planner's `plan`, a batch


class Simulation:
    def __init__(self, profile: PoolProfile, scenario: Scenario) -> None:
        self._scenario, self._draw = scenario, random.Random(scenario.seed)
        self._activity = [CostCurve(stage.activity) for stage in profile.stages]
        longest = int((scenario.prompt_tokens + scenario.new_tokens) * (1 + scenario.length_spread)) + 2
        all_blocks = scenario.requests * blocks_for(longest, _BLOCK_SIZE)
        costs = [CostCurve(stage.forward) for stage in profile.stages]
        intervals, slacks = default_bounds(costs, (scenario.batches[TARGET],) * 2, scenario.depth)
        residency = scenario.residency or scenario.policy != "pooled"  # the baselines never move a request
        specs, self.workers = [], []
        for stage, measured in enumerate(profile.stages):
            copy_cost = CostCurve([(0, 0.0)] if scenario.ideal_copies else measured.copy)
            host, limit = Extents(all_blocks, _BLOCK_SIZE), scenario.batches[stage]
            specs.append(
                StageSpec(
                    costs[stage],
                    copy_cost,
                    measured.token_bytes,
                    longest,
                    host,
                    limit,
                    intervals[stage],
                    slacks[stage],
                    measured.key_seconds,
                )
            )
            needed = all_blocks if residency else min(all_blocks, 2 * limit * blocks_for(longest, _BLOCK_SIZE))
            blocks = max(scenario.kv_tokens, longest + _BLOCK_SIZE) // _BLOCK_SIZE if scenario.kv_tokens else needed
            self.workers.append(
                [
                    Worker(stage, index, BlockPool(blocks, _BLOCK_SIZE, False))
                    for index in range(scenario.workers[stage])
                ]
            )
        if scenario.policy == "colocated":
            share_devices(self.workers)
        self.planner = Planner(
            specs,
            self.workers,
            make_policy(scenario.policy),
            2**30 if not scenario.prefill else 8192,
            scenario.depth,
            residency,
        )
        self.planner.judge = Judge(looks_up=False)  # the made-up tokens repeat
        self._events: list[tuple[float, int, Sequence | Batch | Transfer]] = []
        self._order = itertools.count()
        self._free_at: dict[object, float] = {}  # of the driver, each worker, and each direction of its link
        self._with_driver: set[Batch] = set()
        self._busy = self._served = self._lived = self._rounds = self._tokens = 0.0
        self._batches, self._batched = [0, 0], [0, 0]

    def _length(self, mean: int) -> int:
        return max(1, round(mean * (1 + self._scenario.length_spread * self._draw.uniform(-1, 1))))

    def _in_window(self, start: float, end: float) -> float:
        low, high = self._scenario.window or (start, end)
        return max(0.0, min(end, high) - max(start, low))

    def _occupy(self, resource: object, now: float, seconds: float, event: Batch | Transfer) -> float:
        start = max(now, self._free_at.get(resource, 0.0))
        self._free_at[resource] = start + seconds
        heapq.heappush(self._events, (round(start + seconds, 9), next(self._order), event))
        return start

    def _begin(self, batch: Batch, now: float) -> None:
        stage, size, seconds = batch.worker.stage, len(batch.items), batch.predicted_seconds
        cost, depth = self.planner.specs[stage].forward_cost, self._scenario.depth
        if not self._scenario.prefill:
            decoding = sum(
                item.end - max(item.start, item.request.sequence.prompt_len) for item in batch.items.values()
            )
            seconds = depth * cost(size) if stage == DRAFT else cost(decoding) * bool(decoding)
            batch.predicted_seconds = seconds
        start = self._occupy(batch.worker, now, seconds, batch)
        self.planner.started(batch, start)
        counted = self._in_window(start, start + seconds)
        self._busy += counted * min(1.0, self._activity[stage](size))
        self._served += counted * size
        self._batches[stage] += 1
        self._batched[stage] += size
        if stage == TARGET and seconds:  # a batch on the window's edge counts in part
            self._rounds += (
                counted / seconds * sum(item.start >= item.request.sequence.prompt_len for item in batch.items.values())
            )

    def _complete(self, batch: Batch, now: float) -> None:
        """Every draft is 0. The target draws 0 where the script accepts it."""
        items, acceptance = batch.items.values(), self._scenario.acceptance
        if batch.worker.stage == DRAFT:
            self.planner.drafted(batch, [Drafts([0] * item.depth, [acceptance] * item.depth) for item in items], now)
            return
        draws = [Draws([int(self._draw.random() >= acceptance) for _ in range(item.chunk.sampled)]) for item in items]
        self.planner.verified(batch, draws, now)

    def _apply(self, event: Sequence | Batch | Transfer, now: float) -> None:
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
            self._tokens += (low < now <= high) * (sum(request.sequence.committed for request in event.items) - before)

    def run(self) -> Outcome:
        scenario, planner, now, planning = self._scenario, self.planner, 0.0, 0.0
        arrivals: Items[float] = [0.0] * scenario.requests
        if scenario.arrivals_per_second:
            arrivals = list(
                itertools.accumulate(self._draw.expovariate(scenario.arrivals_per_second) for _ in arrivals)
            )
        for arrival in arrivals:
            prompt = self._length(scenario.prompt_tokens)
            heapq.heappush(
                self._events,
                (arrival, next(self._order), Sequence([0] * prompt, prompt + self._length(scenario.new_tokens))),
            )
        while self._events and not (scenario.window and now > scenario.window[1]):
            self._lived += (len(planner.requests) + len(planner.waiting)) * self._in_window(now, self._events[0][0])
            now = self._events[0][0]
            while self._events and self._events[0][0] == now:  # all that happens at one instant, then one plan
                self._apply(heapq.heappop(self._events)[2], now)
            started = time.perf_counter()
            commands = planner.plan(now)
            planning += time.perf_counter() - started
            for command in commands:
                if isinstance(command, Batch):
                    self._begin(command, now)
                else:
                    worker = command.batch.worker
                    self._occupy(
                        (worker, command.to_host), now, planner.specs[worker.stage].copy_cost(command.tokens), command
                    )
        seconds = self._in_window(0.0, now) or 1.0
        devices = scenario.workers[TARGET] if scenario.policy == "colocated" else sum(scenario.workers)
        return Outcome(
            self._rounds / seconds,
            self._tokens / seconds,
            self._busy / seconds / devices,
            self._served / (self._lived or 1.0),
            [size / max(count, 1) for size, count in zip(self._batched, self._batches, strict=True)],
            [wait / max(count, 1) for wait, count in zip(planner.exposed_kv_wait, self._batches, strict=True)],
            planner.stats.h2d_bytes,
            planning / max(sum(self._batches), 1),
        )
