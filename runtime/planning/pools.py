"""A pool's predicted rate: NebulaSD's equation 3, for requests that go round in whole batches."""

import math
from typing import NamedTuple

from runtime.costs import CostModel
from runtime.pool.tuning import MOST_DRAFT_BATCH_RATIO

_ITERATIONS = 8
_HEADROOM = 1.5  # the ratio of a draft batch's limit to its mean size


class PoolRate(NamedTuple):
    rounds_per_second: float
    draft_batch: int
    target_batch: int
    bottleneck: str


class PoolLayout(NamedTuple):
    draft: CostModel
    target: CostModel
    draft_workers: int
    target_workers: int
    context: int  # each request's tokens
    host_seconds: tuple[float, float]  # the driver's time for a batch, and for each request in it

    def rate(self, requests: int, depth: int, max_batch: int) -> PoolRate:
        """The better of one batch for each target, and two, of which one is drafted while the other is verified."""
        batches = (min(max_batch, math.ceil(requests / (each * self.target_workers))) for each in (1, 2))
        return max(self._rate_at(requests, depth, batch) for batch in batches)

    def _rate_at(self, requests: int, depth: int, batch: int) -> PoolRate:
        """A draft batch is whatever came back while the last one ran, so its size and the rate are found together."""
        verifying = self.target.verification(batch, depth, batch * self.context)
        for_batch, for_request = self.host_seconds
        on_host = for_batch + batch * for_request
        draft_batch = float(batch)
        queueing = 0.0
        for _ in range(_ITERATIONS):
            drafting = self.draft.drafting(draft_batch, depth, draft_batch * self.context)
            limits = {
                "target workers": self.target_workers * batch / verifying,
                "draft workers": self.draft_workers * MOST_DRAFT_BATCH_RATIO * batch / drafting,
                "the driver": 1 / for_request if for_request else math.inf,
                "a round's latency": requests / (verifying + queueing + drafting + on_host),  # Little's law
            }
            arriving = min(limits.values()) * drafting / self.draft_workers  # requests during one draft batch
            draft_batch = max(batch, arriving)
            queueing = drafting / 2 * min(1.0, arriving / batch) * (self.target_workers > self.draft_workers)
        bottleneck = min(limits, key=limits.__getitem__)
        return PoolRate(limits[bottleneck], batch * math.ceil(_HEADROOM * arriving / batch), batch, bottleneck)
