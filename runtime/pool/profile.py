"""Measured costs of the two sides, and the planner's settings that follow from them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from runtime.costs import CostCurve
from runtime.pool.state import DRAFT, TARGET, SideSpec
from runtime.speculation.depth import tokens_per_round
from runtime.stored import Format, check_types

_FORMAT = Format("outrider-pool-profile", version=2)
MOST_DRAFT_BATCH_RATIO = 4
_SHORT_CONTEXT = 256
Points = Sequence[Sequence[float]]
# The paper's figures, in milliseconds, by side.
_PAPER_COMPUTE, _PAPER_INTERVALS, _PAPER_SLACK = (87, 28), (160, 130), 30


@dataclass
class SideProfile:
    forward: Points  # (rows, seconds)
    copy: Points  # (tokens, seconds)
    token_bytes: int
    activity: Points = ((1, 1.0),)  # (requests, share of the device at work), where known
    key_seconds: float = 0.0  # that each position of each request's context adds to a forward; from version 2


@dataclass
class PoolProfile:
    source: str  # the models and hardware, in words
    draft: SideProfile
    target: SideProfile
    driver_seconds: float | None = None  # of CPU for a request's round, if that was measured; from version 2

    @property
    def sides(self) -> tuple[SideProfile, SideProfile]:
        return self.draft, self.target

    def to_dict(self) -> dict[str, Any]:
        return _FORMAT.stamp(asdict(self))

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(self.to_dict()) + "\n")

    @classmethod
    def read(cls, path: Path) -> "PoolProfile":
        stored = _FORMAT.read(path)
        try:
            profile = cls(stored["source"], SideProfile(**stored["draft"]), SideProfile(**stored["target"]))
            check_types(stored, {"driver_seconds": float | None}, path)
            profile.driver_seconds = stored.get("driver_seconds")
            for side in profile.sides:
                check_types(asdict(side), {"token_bytes": int, "key_seconds": float}, path)
                for points in (side.forward, side.copy, side.activity):
                    CostCurve.checked(points)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a valid pool profile: {error!r}") from error
        return profile


Cost = Callable[[float, int], float]  # a forward's seconds, by its requests and the drafts that each has


def cost_of(curve: CostCurve, context_seconds: float = 0.0) -> Cost:
    """`context_seconds` is what reading one request's context adds, however many rows it has."""
    return lambda requests, drafts: curve(requests * (drafts + 1)) + requests * context_seconds


def side_seconds(costs: Sequence[Cost], batches: Sequence[float], depth: int) -> tuple[float, float]:
    return depth * costs[DRAFT](batches[DRAFT], 0), costs[TARGET](batches[TARGET], depth)


def default_draft_batch(draft: SideProfile, target_batch: int) -> int:
    """A multiple of the target's, for as long as a larger batch makes a draft clearly cheaper."""
    batch = target_batch
    cost = cost_of(CostCurve(draft.forward), _SHORT_CONTEXT * draft.key_seconds)
    while batch < MOST_DRAFT_BATCH_RATIO * target_batch and cost(2 * batch, 0) < 1.5 * cost(batch, 0):
        batch *= 2
    return batch


def default_bounds(costs: Sequence[CostCurve], batches: Sequence[int], depth: int) -> tuple[list[float], list[float]]:
    """Each side's service interval and slack: the paper's, scaled to the round.

    A side that is quicker beside the other than it was there scales by its own time. It would otherwise stand idle,
    waiting to fill a batch that it could have run several times over.
    """
    seconds = side_seconds([cost_of(each) for each in costs], batches, depth)
    of_round = sum(seconds) / sum(_PAPER_COMPUTE)
    scales = [min(of_round, own / papers) for own, papers in zip(seconds, _PAPER_COMPUTE, strict=True)]
    intervals = [scale * interval for scale, interval in zip(scales, _PAPER_INTERVALS, strict=True)]
    return intervals, [scale * _PAPER_SLACK for scale in scales]


def batches_for(limits: Sequence[int], workers: Sequence[int], requests: int, depth: int) -> list[float]:
    """By side, with the requests spread over all the workers that have work."""
    working = sum(workers) if depth else workers[TARGET]
    return [min(limit, max(1.0, requests / working)) for limit in limits]


def rounds_per_second(
    costs: Sequence[Cost],
    limits: Sequence[int],
    workers: Sequence[int],
    requests: int,
    depth: int,
) -> float:
    """Equation 3, and Little's law where there are too few requests to keep a side busy."""
    batches = batches_for(limits, workers, requests, depth)
    seconds = side_seconds(costs, batches, depth)
    capacities = [count * batch / each for count, batch, each in zip(workers, batches, seconds, strict=True) if each]
    return min(*capacities, requests / sum(seconds))


def tokens_per_second(
    specs: Sequence[SideSpec], workers: Sequence[int], requests: int, context: float, acceptance: float, depth: int
) -> float:
    costs = [cost_of(spec.forward_cost, context * spec.key_seconds) for spec in specs]
    limits = [spec.max_batch for spec in specs]
    return tokens_per_round(acceptance, depth) * rounds_per_second(costs, limits, workers, requests, depth)


def best_depth(
    specs: Sequence[SideSpec], workers: Sequence[int], requests: int, context: float, acceptance: float, most: int
) -> int:
    """0 where the targets are faster by themselves."""
    rates = [tokens_per_second(specs, workers, requests, context, acceptance, depth) for depth in range(most + 1)]
    return rates.index(max(rates))
