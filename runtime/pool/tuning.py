"""Keeps a pool's costs true as it runs, and with `num_speculative_tokens="auto"` its depth."""

from runtime.pool.planner import Planner
from runtime.pool.profile import best_depth, tokens_per_second
from runtime.pool.state import TARGET, PoolBatch

_LEARNING_RATE = 0.15
_RETUNE_EVERY = 8  # of the targets' batches
_HOPEFUL_RATE = 0.9
_HOPELESS_PROBE_EVERY = 4 * _RETUNE_EVERY


class Tuner:
    def __init__(self, planner: Planner, chooses_depth: bool) -> None:
        self._planner, self._chooses_depth = planner, chooses_depth
        self._batches = 0

    def observe(self, batch: PoolBatch, seconds: float) -> None:
        self._correct_costs(batch, seconds)
        if self._chooses_depth and batch.worker.side == TARGET:
            if self._batches % _RETUNE_EVERY == 0 and self._planner.requests:
                self._choose_depth(batch)
            self._batches += 1

    def _correct_costs(self, batch: PoolBatch, seconds: float) -> None:
        """Its rows and its contexts share the error as they shared the prediction."""
        spec = self._planner.board.specs[batch.worker.side]
        ratio = seconds / batch.predicted_seconds
        rows = len(batch.items) if batch.forwards > 1 else batch.rows
        spec.forward_cost.observe(rows, spec.forward_cost(rows) * ratio)
        share_of_keys = batch.forwards * batch.keys * spec.key_seconds / batch.predicted_seconds
        believed_error = min(max(ratio, 0.5), 1.5) - 1
        spec.key_seconds *= 1 + _LEARNING_RATE * share_of_keys * believed_error

    def _choose_depth(self, verified: PoolBatch) -> None:
        board, rate = self._planner.board, self._planner.acceptance.rate
        workers = [len(each) for each in board.workers]
        context = verified.keys / len(verified.items)
        load = board.specs, workers, len(self._planner.requests), context
        board.depth = best_depth(*load, rate, board.max_depth)

        # A draft must be likely to give the tokens that its target would make in the time of its row.
        forward_cost = board.specs[TARGET].forward_cost
        requests = len(verified.items)
        rows = requests * (board.depth + 1)
        row_seconds = (forward_cost(rows) - forward_cost(rows - requests)) / requests
        board.least_chance = row_seconds * tokens_per_second(*load, rate, board.depth) / workers[TARGET]

        # At depth 0 one request tries a draft, to find out whether they have become good, or cheap.
        board.probes = 0
        if not board.depth:
            is_due = self._batches % _HOPELESS_PROBE_EVERY == 0
            board.probes = int(is_due or best_depth(*load, _HOPEFUL_RATE, board.max_depth) > 0)
