"""The planner's settings, and a round's time, as they follow from the two sides' costs."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from runtime.costs import CostModel
from runtime.pool.state import DRAFT, TARGET, PoolState, SideSpec
from runtime.speculation.depth import DepthController, best_depth, tokens_per_round
from runtime.speculation.guesses import GUESS_COUNTS, MOST_BRANCHES, share_with_drafts, tokens_per_round_ahead

MOST_DRAFT_BATCH_RATIO = 4
_SHORT_CONTEXT = 256
_RETUNE_EVERY = 8  # The depth is chosen again after this many target batches.
_RETUNE_AHEAD_EVERY = 32  # Choosing guesses too takes longer, and a draft worker waits for it.
_LOAD_CHANGE = 1.3  # A change in the number of requests by this factor is followed at once.
_HOPEFUL_ACCEPTANCE = 0.9  # Probes are frequent if drafts would pay at this acceptance.
_HOPELESS_PROBE_EVERY = 4 * _RETUNE_EVERY  # Otherwise, one probe comes in this many target batches.
_ACCEPTANCE_MEMORY = 1000  # The acceptance is averaged over this many drafts.
_PROBE_MEMORY = 16  # At depth 0, where only probes draft, the acceptance is averaged over this many.
_AHEAD_MARGIN = 1.03  # Under `auto`, drafting ahead must win by more than the estimates' noise.
_HAND_OVERS_A_ROUND = 1.5  # A draft batch goes out and comes back; before that, a verdict only comes back.
_AVERAGING_RATE = 0.1  # A new measurement has this weight in a moving average.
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


class Tuner:
    """Chooses a pool's depth and guesses from its costs, its load and its drafts' acceptance."""

    def __init__(self, state: PoolState, tunes_depth: bool, draft_ahead: str) -> None:
        self._state = state
        self._tunes_depth = tunes_depth
        self._draft_ahead = draft_ahead
        costs = state.specs[TARGET].costs, state.specs[DRAFT].costs
        self.controller = DepthController(state.max_depth, *costs, _ACCEPTANCE_MEMORY, _PROBE_MEMORY)
        self._workers = [len(each) for each in state.workers]
        self._target_batches = 0
        self._tuned_for = 0  # The pool had this many requests when it was last tuned.
        self._hand_over = 0.0  # the seconds that a draft batch takes beyond its device's, there and back
        self._jitter = 0.0  # the share by which such a batch's time is out, on average

    def after_a_draft_batch(self, predicted: float, on_the_device: float, in_all: float) -> None:
        """Learns from the batch's seconds: as predicted, as they were, and from its dispatch to its answer."""
        self._hand_over += _AVERAGING_RATE * (max(0.0, in_all - on_the_device) - self._hand_over)
        self._jitter += _AVERAGING_RATE * (min(abs(on_the_device / predicted - 1), 1.0) - self._jitter)

    def retune_for_load(self, sequences: Collection[Any]) -> None:
        """Tunes at once if the load has changed.

        Drafting ahead suits only light loads, and begins with a request's prefill, before anything is timed.
        """
        count = len(sequences)
        if self._draft_ahead == "off" or not count:
            return
        is_similar_load = 1 / _LOAD_CHANGE < self._tuned_for / count < _LOAD_CHANGE
        if not is_similar_load:
            context = sum([sequence.committed for sequence in sequences]) / count
            self._tune(count, min(count, self._state.specs[TARGET].max_batch), context)

    def after_a_target_batch(self, sequences: Collection[Any], batch: int, context: float) -> None:
        period = _RETUNE_AHEAD_EVERY if self._state.num_guesses else _RETUNE_EVERY
        if self._target_batches % period == 0 and sequences:
            self._tune(len(sequences), batch, context)
        self._target_batches += 1

    def _tune(self, requests: int, batch: int, context: float) -> None:
        state = self._state
        self._tuned_for = requests
        state.acceptance = round(self.controller.acceptance, 2)
        token_seconds = self._tune_depth(requests, batch, context)
        state.num_guesses = 0
        if self._draft_ahead == "off":
            return
        depths = range(1, state.max_depth + 1) if self._tunes_depth else [state.max_depth]
        affordable = min(MOST_BRANCHES, state.max_tokens) * self._workers[DRAFT] // requests
        counts = [count for count in GUESS_COUNTS if count <= affordable]
        is_forced = self._draft_ahead == "on"
        if not (counts or is_forced):
            return
        seconds_ahead, num_guesses, depth = min(
            (self._token_seconds_ahead(requests, context, depth, count), count, depth)
            for depth in depths
            for count in counts or [1]
        )
        if is_forced or seconds_ahead * _AHEAD_MARGIN < token_seconds:
            state.num_guesses = num_guesses
            state.depth = self.controller.depth = depth
            state.least_chance = None
            state.probes = 0

    def _tune_depth(self, requests: int, batch: int, context: float) -> float:
        """Chooses for rounds that alternate, and returns the pool's seconds for a token in those."""
        state = self._state
        load = state.specs, self._workers, requests, context
        if not self._tunes_depth:
            return round_seconds(*load, state.max_depth) / tokens_per_round(state.acceptance, state.max_depth)
        rounds = [round_seconds(*load, depth) for depth in range(state.max_depth + 1)]
        token_seconds = self.controller.choose_from(rounds)
        state.depth = self.controller.depth
        state.least_chance = self.controller.least_chance(batch, token_seconds * self._workers[TARGET])
        # At depth 0 one request tries a draft, to find out whether drafts have become good, or cheap.
        is_due = self._target_batches % _HOPELESS_PROBE_EVERY == 0
        needs_probe = not state.depth and (is_due or best_depth(rounds, _HOPEFUL_ACCEPTANCE)[0] > 0)
        state.probes = 1 if needs_probe else 0
        return token_seconds

    def _token_seconds_ahead(self, requests: int, context: float, depth: int, guesses: int) -> float:
        """The pool's seconds for a token when it drafts ahead.

        A round lasts as long as its slower side. A draft batch needs room for its jitter, or it is often late.
        """
        state = self._state
        draft, target = state.specs
        guessing, verifying = (math.ceil(requests / workers) for workers in self._workers)
        rows = 1 + depth * share_with_drafts(state.acceptance, depth, guesses)
        batches = math.ceil(verifying / target.max_batch)
        on_targets = batches * target.costs.forward(verifying / batches * rows, verifying / batches * context)
        branches = guessing * guesses
        on_drafts = draft.costs.drafting_ahead(guessing * rows, guessing * context, depth, branches, branches * context)
        seconds = max(on_targets, on_drafts * (1 + 2 * self._jitter) + _HAND_OVERS_A_ROUND * self._hand_over)
        return seconds / (requests * tokens_per_round_ahead(state.acceptance, depth, guesses))
