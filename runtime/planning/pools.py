"""A pool's predicted rate: NebulaSD's equation 3, for requests that go round in whole batches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runtime.pool.profile import MOST_DRAFT_BATCH_RATIO, Cost
from runtime.pool.state import DRAFT, TARGET

_ITERATIONS = 8
_HEADROOM = 1.5  # of a draft batch's limit over its mean


class PoolRate(NamedTuple):
    rounds_per_second: float
    draft_batch: int
    target_batch: int
    bottleneck: str


def _rate_at(
    costs: Sequence[Cost], workers: Sequence[int], requests: int, depth: int, batch: int, host: tuple[float, float]
) -> PoolRate:
    """A draft batch is whatever has come back while the last one ran, so its size and the rate are found together."""
    verifying = costs[TARGET](batch, depth)
    draft_batch = float(batch)
    queueing = 0.0
    host_seconds = host[0] + batch * host[1]
    for _ in range(_ITERATIONS):
        drafting = depth * costs[DRAFT](draft_batch, 0)
        limits = {
            "target workers": workers[TARGET] * batch / verifying,
            "draft workers": workers[DRAFT] * MOST_DRAFT_BATCH_RATIO * batch / drafting,
            "the driver": 1 / host[1] if host[1] else math.inf,
            "a round's latency": requests / (verifying + queueing + drafting + host_seconds),  # Little's law
        }
        arriving = min(limits.values()) * drafting / workers[DRAFT]  # at a draft worker, during one of its batches
        draft_batch = max(batch, arriving)
        queueing = drafting / 2 * min(1.0, arriving / batch) * (workers[TARGET] > workers[DRAFT])
    bottleneck = min(limits, key=limits.__getitem__)
    return PoolRate(limits[bottleneck], batch * math.ceil(_HEADROOM * arriving / batch), batch, bottleneck)


def pool_rate(
    costs: Sequence[Cost], workers: Sequence[int], requests: int, depth: int, most: int, host: tuple[float, float]
) -> PoolRate:
    """With one batch of at most `most` for each target, or two, of which one is drafted while the other is verified.

    `host` is the driver's seconds for a batch, and for each request in it.
    """
    batches = (min(most, math.ceil(requests / (each * workers[TARGET]))) for each in (1, 2))
    return max(_rate_at(costs, workers, requests, depth, batch, host) for batch in batches)
