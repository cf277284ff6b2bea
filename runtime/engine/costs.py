"""How long work takes: measured at start-up, corrected as it runs."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable
from functools import partial

import torch

from runtime.model.runner import Runner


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


class Stopwatch:
    """Times work on a device without waiting for it. Read `laps` once the work is known to be done."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        self._times.append(time.monotonic())
        if self._on_gpu:
            self._events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    @property
    def started(self) -> float:
        return self._times[0]

    def laps(self) -> list[float]:
        if not self._on_gpu:
            return [after - before for before, after in zip(self._times, self._times[1:], strict=False)]
        self._events[-1].synchronize()
        return [before.elapsed_time(after) / 1e3 for before, after in zip(self._events, self._events[1:], strict=False)]


def fastest(run: Callable[[], object], device: torch.device, repeats: int = 3, enough_seconds: float = 0.3) -> float:
    """The best of a few runs; fewer if they are slow."""
    times: list[float] = []
    while len(times) < repeats and sum(times) < enough_seconds:
        watch = Stopwatch(device)
        run()
        watch.mark()
        times += watch.laps()
    return min(times)


def measure_rows(runner: Runner, most_rows: int) -> CostCurve:
    """A forward's time by its number of rows. It stops once time grows with rows, where a line will do."""
    points: list[tuple[float, float]] = []
    # 5 and 6 are the heights of the CPU kernels' tiles, past which the time jumps.
    for rows in (1, 4, 5, 6, 8, 16, 32, 64, 128, 256, 512):
        points.append((rows, fastest(partial(runner.run, runner.scratch_chunks(rows, 1)), runner.device)))
        if rows >= most_rows or (rows >= 16 and points[-1][1] > 1.6 * points[-2][1]):
            break
    return CostCurve(points)
