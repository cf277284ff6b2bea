"""Curves of how long work takes: measured at start-up, corrected as it runs."""

from bisect import bisect_left
from collections.abc import Iterable


class CostCurve:
    """Seconds against a size: linear between the known points, and along the last slope beyond them."""

    MOST_RISE = 1.5  # that one measurement is believed to show: it may have been a stall
    _MOST_FALL = 0.5
    _SHARED_RATE, _OWN_RATE, _STALE_RATE = 0.25, 0.04, 0.6
    _STALE_AFTER = 24  # measurements at other sizes

    def __init__(self, points: Iterable[Iterable[float]]) -> None:
        self.sizes, self.seconds = (list(column) for column in zip(*sorted(map(tuple, points)), strict=True))
        self._measurements, self._was_as_expected = 0, True
        self._unconfirmed: tuple[float, float] | None = None  # a size, and the error that may be its own
        self._last_measured: dict[float, int] = {}  # by size

    @classmethod
    def checked(cls, points: Iterable[Iterable[float]]) -> "CostCurve":
        """From a file that someone may have written by hand."""
        curve = cls(points)
        are_distinct = len(set(curve.sizes)) == len(curve.sizes)
        are_positive = all(0 < value < float("inf") for value in curve.seconds)
        if not (are_distinct and are_positive):
            raise ValueError("a curve needs distinct sizes and positive values")
        return curve

    @property
    def points(self) -> list[tuple[float, float]]:
        return list(zip(self.sizes, self.seconds, strict=True))

    def _between(self, size: float) -> tuple[int, float]:
        """The point above `size`, and how far `size` is towards it from the one before."""
        upper = min(max(bisect_left(self.sizes, size), 1), len(self.sizes) - 1)
        return upper, max(0.0, (size - self.sizes[upper - 1]) / (self.sizes[upper] - self.sizes[upper - 1]))

    def __call__(self, size: float) -> float:
        if len(self.sizes) == 1:
            return self.seconds[0]
        upper, share = self._between(size)
        low, high = self.seconds[upper - 1], self.seconds[upper]
        if share > 1 and high < low:  # beyond the last point, a cost never falls
            return high
        return low + share * (high - low)

    def scale(self, factor: float) -> None:
        self.seconds = [value * factor for value in self.seconds]

    def keep_pace(self, ratio: float) -> None:
        """Moves the whole curve towards a measurement that was `ratio` times what was expected."""
        self.scale(1 + self._SHARED_RATE * self._believed_error(ratio))

    def _believed_error(self, ratio: float) -> float:
        return min(max(ratio, self._MOST_FALL), self.MOST_RISE) - 1

    def observe(self, size: float, seconds: float) -> None:
        """Moves the curve towards a measurement.

        A busy machine or longer contexts slow all sizes, so nearly all of the correction is shared. Otherwise a busy
        spell would bend the curve at the sizes that were in use. But where a size has not been in use, the error is its
        own, if the measurements before and after it show that the machine has kept its pace.
        """
        while size > self.sizes[-1]:
            self.seconds.append(self(2 * self.sizes[-1]))
            self.sizes.append(2 * self.sizes[-1])
        ratio = seconds / self(size)
        if len(self.sizes) == 1:
            self.keep_pace(ratio)
            return
        is_as_expected = 1 / self.MOST_RISE < ratio < self.MOST_RISE
        if self._unconfirmed and is_as_expected:
            self._bend(*self._unconfirmed)
            ratio = seconds / self(size)
        self._unconfirmed = None
        if not self._is_stale(size):
            self.keep_pace(ratio)
            self._bend(size, self._believed_error(ratio) * self._OWN_RATE)
        elif is_as_expected:
            self._bend(size, (ratio - 1) * self._STALE_RATE)
        elif self._was_as_expected:  # a fall is no stall, so it is believed in full
            self._unconfirmed = size, self._believed_error(ratio) * self._STALE_RATE if ratio > 1 else ratio - 1
        self._was_as_expected = is_as_expected

    def _is_stale(self, size: float) -> bool:
        """It also counts the measurement."""
        upper, share = self._between(size)
        nearest = self.sizes[upper if share > 0.5 else upper - 1]
        self._measurements += 1
        since = self._measurements - self._last_measured.get(nearest, 0)
        self._last_measured[nearest] = self._measurements
        return since > self._STALE_AFTER

    def _bend(self, size: float, error: float) -> None:
        upper, share = self._between(size)
        self.seconds[upper - 1] *= 1 + error * (1 - share)
        self.seconds[upper] *= 1 + error * share
