"""Selective speculation (Spexis 5.1): which drafts are worth a row, and the share to drop."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable

from runtime.costs import CostModel


def tokens_per_tick(batch: float, stages: int, accuracy: float, drop: float = 0.0) -> float:
    """Equation 2, where a token is early only if its draft was kept and right. Exact, unlike equation 4."""
    return batch / (stages - (stages - 1) * (1 - drop) * accuracy)


def rows_per_tick(batch: float, stages: int, accuracy: float, drop: float = 0.0) -> float:
    """The first stage's rows: one for each token, and those run behind a wrong draft until its verdict comes.

    Equation 3 approximates this.
    """
    behind_a_wrong_draft = sum((1 - drop) ** ahead for ahead in range(stages - 1))
    return tokens_per_tick(batch, stages, accuracy, drop) * (1 + (1 - drop) * (1 - accuracy) * behind_a_wrong_draft)


class Selector:
    """Ranks a draft against recent ones, not against its batch, so that it also works at batch 1."""

    _WINDOW = 512  # drafts
    _RETUNE_EVERY = 64
    _LEAST_OUTCOMES = 256  # With fewer, the best of ten ratios is mostly luck.
    _MARGIN = 1.03  # Dropping must win by more than the estimates' noise.
    _CHOICES = tuple(tenth / 10 for tenth in range(10))

    def __init__(self, stages: int, drop: float | None, costs: CostModel | None = None) -> None:
        """`drop` is the share of drafts to drop. If None, it is tuned from their outcomes and a tick's `costs`."""
        self._stages = stages
        self._costs = costs
        self._tuned = drop is None
        self.drop = drop or 0.0
        self._recent: deque[float] = deque()
        self._ranked: list[float] = []
        self._outcomes: deque[tuple[float, bool]] = deque(maxlen=2 * self._WINDOW)
        self._since_tuning = 0
        self._mean_context = 0.0  # This is a moving average of the lengths of the drafts' sequences.
        self.early_share = 0.5  # the share of recent tokens that took one tick
        self.rank(())

    def keeps(self, confidence: float) -> bool:
        """Whether to run a draft. `confidence` is the log of its chance, summed over its unverified tail."""
        return confidence >= self._least_kept

    def rank(self, confidences: Iterable[float]) -> None:
        """Adds a tick's drafts to the recent ones, after `keeps` has decided on them."""
        for confidence in confidences:
            self._recent.append(confidence)
            insort(self._ranked, confidence)
            if len(self._recent) > self._WINDOW:
                del self._ranked[bisect_left(self._ranked, self._recent.popleft())]
        dropped = int(self.drop * len(self._ranked))
        if self.drop == 1:
            self._least_kept = math.inf
        else:
            self._least_kept = self._ranked[dropped] if dropped else -math.inf

    def observe(self, confidence: float, right: bool, kept: bool, batch: int, context: int = 0) -> None:
        """Learns whether a draft was right. Dropped drafts count too, so every drop ratio stays measured.

        `context` is the length of the draft's sequence, which each of its rows reads.
        """
        was_early = right and kept
        self.early_share += 0.01 * (was_early - self.early_share)
        self._outcomes.append((confidence, right))
        self._since_tuning += 1
        self._mean_context += (context - self._mean_context) / self._RETUNE_EVERY
        if self._tuned and self._since_tuning >= self._RETUNE_EVERY and len(self._outcomes) >= self._LEAST_OUTCOMES:
            self._since_tuning = 0
            ranked = [right for _, right in sorted(self._outcomes)]
            self.drop = max(self._CHOICES, key=lambda drop: self._tokens_per_second(batch, ranked, drop))

    def _tokens_per_second(self, batch: int, ranked: list[bool], drop: float) -> float:
        """The speed at that drop ratio. `ranked` says whether each recent draft was right, least confident first."""
        assert self._costs is not None
        kept = ranked[int(drop * len(ranked)) :]
        accuracy = sum(kept) / len(kept)
        tokens = tokens_per_tick(batch, self._stages, accuracy, drop)
        rows = rows_per_tick(batch, self._stages, accuracy, drop)
        speed = tokens / self._costs.forward(rows, rows * self._mean_context)
        return speed / self._MARGIN if drop else speed
