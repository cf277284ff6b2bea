"""Curves of how long work takes: measured at start-up, corrected as it runs."""

from bisect import bisect_left
from collections.abc import Iterable


class CostCurve:
    """Seconds against a size: linear between the known points, and along the last slope beyond them."""

    _LEARNING_RATE = 0.15

    def __init__(self, points: Iterable[Iterable[float]]) -> None:
        self.sizes, self.seconds = (list(column) for column in zip(*sorted(map(tuple, points)), strict=True))

    @classmethod
    def checked(cls, points: Iterable[Iterable[float]]) -> "CostCurve":
        """From a file that someone may have written by hand."""
        curve = cls(points)
        if len(set(curve.sizes)) < len(curve.sizes) or not all(0 < value < float("inf") for value in curve.seconds):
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
        return high if share > 1 and high < low else low + share * (high - low)

    def observe(self, size: float, seconds: float) -> None:
        """Moves the curve towards a measurement. Half the correction is shared by every point, since a busy
        machine or longer contexts slow all sizes; one stall cannot move it far."""
        while size > self.sizes[-1]:
            self.seconds.append(self(2 * self.sizes[-1]))
            self.sizes.append(2 * self.sizes[-1])
        error = self._LEARNING_RATE * (min(max(seconds / self(size), 0.5), 1.5) - 1)
        self.seconds = [value * (1 + error) for value in self.seconds]
        if len(self.sizes) > 1:
            upper, share = self._between(size)
            self.seconds[upper - 1] *= 1 + error * (1 - share)
            self.seconds[upper] *= 1 + error * share
