"""How long work takes on one executor. The times are measured at start-up, and corrected as the work runs."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

MOST_RISE = 1.5  # One measurement is believed to show at most this slowdown, since it may have been a stall.
_MOST_FALL = 0.5
# A block drafter reads a position with only each layer's first matmul, which costs this share of a row.
BLOCK_READING_SHARE = 1 / 8

# The shares of a measurement's error that move a whole curve, the measured size, a stale size, and `key_seconds`.
_SHARED_RATE = 0.25
_OWN_RATE = 0.04
_STALE_RATE = 0.6
_KEY_RATE = 0.15
_STALE_AFTER = 24  # A size is stale after this many measurements at other sizes.


def _believed_error(ratio: float) -> float:
    return min(max(ratio, _MOST_FALL), MOST_RISE) - 1


class CostCurve:
    """Seconds against a size: linear between the known points, and along the last slope beyond them."""

    def __init__(self, points: Iterable[Iterable[float]]) -> None:
        self.sizes, self.seconds = (list(column) for column in zip(*sorted(map(tuple, points)), strict=True))
        self._measurements = 0
        self._last_measured: dict[float, int] = {}  # the number of each size's last measurement
        self._was_as_expected = True
        self._unconfirmed: tuple[float, float] | None = None  # a stale size and its error, until the next measurement

    @classmethod
    def checked(cls, points: Iterable[Iterable[float]]) -> "CostCurve":
        """A curve from a file that someone may have written by hand."""
        curve = cls(points)
        are_distinct = len(set(curve.sizes)) == len(curve.sizes)
        are_positive = all(0 < value < float("inf") for value in curve.seconds)
        if not (are_distinct and are_positive):
            raise ValueError("a curve needs distinct sizes and positive values")
        return curve

    @property
    def points(self) -> list[tuple[float, float]]:
        return list(zip(self.sizes, self.seconds, strict=True))

    def _segment(self, size: float) -> tuple[int, float]:
        """The index of the point above `size`, and how far `size` is towards it from the point before."""
        sizes = self.sizes
        upper = bisect_left(sizes, size, 1, len(sizes) - 1)
        share = (size - sizes[upper - 1]) / (sizes[upper] - sizes[upper - 1])
        return upper, share if share > 0 else 0.0

    def __call__(self, size: float) -> float:
        if len(self.sizes) == 1:
            return self.seconds[0]
        upper, share = self._segment(size)
        low, high = self.seconds[upper - 1 : upper + 1]
        if share > 1 and high < low:  # Beyond the last point, a cost never falls.
            return high
        return low + share * (high - low)

    def scale(self, factor: float) -> None:
        self.seconds = [value * factor for value in self.seconds]

    def keep_pace(self, ratio: float) -> None:
        """Moves the whole curve towards a measurement that was `ratio` times what was expected."""
        self.scale(1 + _SHARED_RATE * _believed_error(ratio))

    def observe(self, size: float, seconds: float) -> None:
        """Moves the curve towards a measurement.

        A busy machine or longer contexts slow all sizes, so nearly all of the correction is shared. Otherwise a busy
        spell would bend the curve at the sizes that were in use. But a size that has not been in use takes its whole
        error, if the measurements before and after it show that the machine has kept its pace.
        """
        while size > self.sizes[-1]:
            self.seconds.append(self(2 * self.sizes[-1]))
            self.sizes.append(2 * self.sizes[-1])
        ratio = seconds / self(size)
        if len(self.sizes) == 1:
            self.keep_pace(ratio)
            return
        is_as_expected = 1 / MOST_RISE < ratio < MOST_RISE
        if self._unconfirmed and is_as_expected:
            self._bend(*self._unconfirmed)
            ratio = seconds / self(size)
        self._unconfirmed = None
        if self._count_measurement(size) <= _STALE_AFTER:
            self.keep_pace(ratio)
            self._bend(size, _believed_error(ratio) * _OWN_RATE)
        elif is_as_expected:
            self._bend(size, (ratio - 1) * _STALE_RATE)
        elif self._was_as_expected:  # A fall cannot be a stall, so it is believed in full.
            error = _believed_error(ratio) * _STALE_RATE if ratio > 1 else ratio - 1
            self._unconfirmed = size, error
        self._was_as_expected = is_as_expected

    def _count_measurement(self, size: float) -> int:
        """Counts a measurement, and returns how many have been made since the last one near `size`."""
        upper, share = self._segment(size)
        nearest = self.sizes[upper if share > 0.5 else upper - 1]
        self._measurements += 1
        since = self._measurements - self._last_measured.get(nearest, 0)
        self._last_measured[nearest] = self._measurements
        return since

    def _bend(self, size: float, error: float) -> None:
        """Corrects the two points around `size`, each by its share of a relative error."""
        upper, share = self._segment(size)
        self.seconds[upper - 1] *= 1 + error * (1 - share)
        self.seconds[upper] *= 1 + error * share


@dataclass
class CostModel:
    """Answers how many seconds a batch takes on one executor. In a pipeline, that is the slowest stage's time.

    A batch's `keys` are the lengths of its requests' contexts, summed. A request's rows read its context only once.
    """

    by_rows: CostCurve  # a forward's seconds, with no context
    key_seconds: float = 0.0  # what each key adds to a forward
    copy: CostCurve = field(default_factory=lambda: CostCurve([(0, 0.0)]))  # a KV copy's seconds, by tokens
    draft_block: int = 0  # as in `ModelConfig`

    def forward(self, rows: float, keys: float = 0) -> float:
        return self.by_rows(rows) + keys * self.key_seconds

    def recomputing(self, positions: int) -> float:
        """The seconds that computing the KV of that many positions adds to forwards that run anyway."""
        return self.forward(1 + positions) - self.forward(1)

    def restoring_pays(self, positions: int, copied_tokens: int) -> bool:
        return self.copy(copied_tokens) < self.recomputing(positions)

    def verification(self, requests: float, depth: int, keys: float = 0) -> float:
        """The seconds that a target takes to verify `depth` drafts for each request."""
        return self.forward(requests * (depth + 1), keys)

    def drafting(self, requests: float, depth: int, keys: float = 0, backlog: float = 0) -> float:
        """The seconds that a drafter takes to make `depth` drafts for each request, after `backlog` further rows."""
        if not depth:
            return 0.0
        if self.draft_block:
            return self.forward(requests * self.draft_block + backlog * BLOCK_READING_SHARE, keys)
        step = self.forward(requests, keys)
        first_step = self.forward(requests + backlog, keys) if backlog else step
        return first_step + (depth - 1) * step

    def drafting_ahead(self, rows: float, keys: float, depth: int, branches: float, branch_keys: float) -> float:
        """The seconds that a drafter takes to read `rows`, and to make `depth` drafts on each of its guesses."""
        return self.forward(rows, keys) + depth * self.forward(branches, branch_keys)

    def observe(self, rows: float, seconds: float, keys: float = 0) -> None:
        """Learns from a forward's time. The rows and the keys share the error as they shared the prediction."""
        if keys:
            expected = self.forward(rows, keys)
            share_of_keys = keys * self.key_seconds / expected
            self.key_seconds *= 1 + _KEY_RATE * share_of_keys * _believed_error(seconds / expected)
            seconds *= 1 - share_of_keys
        self.by_rows.observe(rows, seconds)
