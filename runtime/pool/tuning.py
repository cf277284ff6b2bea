"""Keeps a pool's costs true as it runs, and with `num_speculative_tokens="auto"` its depth."""

from runtime.pool.planner import Planner
from runtime.pool.profile import best_depth, tokens_per_second
from runtime.pool.state import TARGET, Batch

_LEARNING_RATE = 0.15
_RETUNE_EVERY = 8  # of the targets' batches
_HOPEFUL_RATE = 0.9
_HOPELESS_PROBE_EVERY = 4 * _RETUNE_EVERY


class Tuner:
    def __init__(self, planner: Planner, chooses_depth: bool) -> None:
        self._planner, self._chooses_depth = planner, chooses_depth
        self._batches = 0

    def observe(self, batch: Batch, seconds: float) -> None:
        """Its rows and its contexts share the error as they shared the prediction."""
        spec, ratio = self._planner.specs[batch.worker.stage], seconds / batch.predicted_seconds
        rows = len(batch.items) if batch.forwards > 1 else batch.rows
        spec.forward_cost.observe(rows, spec.forward_cost(rows) * ratio)
        share_of_keys = batch.forwards * batch.keys * spec.key_seconds / batch.predicted_seconds
        spec.key_seconds *= 1 + _LEARNING_RATE * share_of_keys * (min(max(ratio, 0.5), 1.5) - 1)
        if self._chooses_depth and batch.worker.stage == TARGET:
            if self._batches % _RETUNE_EVERY == 0 and self._planner.requests:
                self._choose_depth(batch)
            self._batches += 1

    def _choose_depth(self, verified: Batch) -> None:
        planner, targets = self._planner, len(self._planner.workers[TARGET])
        context, rate = verified.keys / len(verified.items), planner.acceptance.rate
        load = planner.specs, [len(pool) for pool in planner.workers], len(planner.requests), context
        planner.depth = best_depth(*load, rate, planner.max_depth)

        # A draft must be likely to give the tokens that its target would make in the time of its row.
        forward_cost, requests = planner.specs[TARGET].forward_cost, len(verified.items)
        rows = requests * (planner.depth + 1)
        row_seconds = (forward_cost(rows) - forward_cost(rows - requests)) / requests
        planner.least_chance = row_seconds * tokens_per_second(*load, rate, planner.depth) / targets

        # At depth 0 one request tries a draft, to find out whether they have become good, or cheap.
        is_due = self._batches % _HOPELESS_PROBE_EVERY == 0
        planner.probes = int(not planner.depth and (is_due or best_depth(*load, _HOPEFUL_RATE, planner.max_depth) > 0))
