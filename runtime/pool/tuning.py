"""The planner's settings, and a round's time, as they follow from the two sides' costs."""

from collections.abc import Sequence

from runtime.costs import CostModel
from runtime.pool.state import DRAFT, TARGET, SideSpec

MOST_DRAFT_BATCH_RATIO = 4
_SHORT_CONTEXT = 256
# These are the paper's figures, in milliseconds, by side.
_PAPER_COMPUTE = (87, 28)
_PAPER_INTERVALS = (160, 130)
_PAPER_SLACK = 30


def _side_seconds(costs: Sequence[CostModel], batches: Sequence[float], depth: int, context: float = 0) -> list[float]:
    """A batch's seconds on each side."""
    drafting = costs[DRAFT].drafting(batches[DRAFT], depth, batches[DRAFT] * context)
    return [drafting, costs[TARGET].verification(batches[TARGET], depth, batches[TARGET] * context)]


def default_draft_batch(costs: CostModel, target_batch: int) -> int:
    """A multiple of the target's batch limit, for as long as a larger batch makes a draft clearly cheaper."""

    def seconds(batch: int) -> float:
        return costs.forward(batch, batch * _SHORT_CONTEXT)

    batch = target_batch
    while batch < MOST_DRAFT_BATCH_RATIO * target_batch and seconds(2 * batch) < 1.5 * seconds(batch):
        batch *= 2
    return batch


def default_bounds(costs: Sequence[CostModel], batches: Sequence[int], depth: int) -> tuple[list[float], list[float]]:
    """Each side's service interval and slack: the paper's, scaled to the round.

    A side that is quicker beside the other than it was there scales by its own time. It would otherwise stand idle,
    waiting to fill a batch that it could have run several times over.
    """
    seconds = _side_seconds(costs, batches, depth)
    of_round = sum(seconds) / sum(_PAPER_COMPUTE)
    scales = [min(of_round, own / papers) for own, papers in zip(seconds, _PAPER_COMPUTE, strict=True)]
    intervals = [scale * interval for scale, interval in zip(scales, _PAPER_INTERVALS, strict=True)]
    return intervals, [scale * _PAPER_SLACK for scale in scales]


def round_seconds(
    specs: Sequence[SideSpec], workers: Sequence[int], requests: int, context: float, depth: int
) -> float:
    """The seconds from one request's round to the next, over the whole pool.

    That is equation 3, or Little's law where there are too few requests to keep a side busy.
    """
    working = sum(workers) if depth else workers[TARGET]
    batches = [min(spec.max_batch, max(1.0, requests / working)) for spec in specs]
    seconds = _side_seconds([spec.costs for spec in specs], batches, depth, context)
    by_side = [each / (count * batch) for count, batch, each in zip(workers, batches, seconds, strict=True)]
    return max(*by_side, sum(seconds) / requests)
