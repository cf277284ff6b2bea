"""An emulated card's time. Values are computed at launch; this says when the card would have had them."""

import time
from itertools import pairwise

from runtime.executor.emulated.card import Card
from runtime.executor.emulated.roofline import Cost
from runtime.executor.stopwatch import Stopwatch

_SHORTEST_SLEEP = 0.0003  # seconds. A shorter one would be mostly its own delay


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


class Resource:
    """It does one thing at a time, so whatever shares it shares its rate."""

    def __init__(self, card: Card) -> None:
        self._slowdown = card.figures.slowdown
        self.free_at = 0.0  # on the monotonic clock, which all processes of a machine share
        self.busy_seconds = 0.0

    @property
    def next_start(self) -> float:
        return max(self.free_at, time.monotonic())

    def occupy(self, seconds: float, asked_at: float | None = None) -> tuple[float, float]:
        """Queues work, by default now, and returns its start and its end."""
        start = max(self.free_at, time.monotonic() if asked_at is None else asked_at)
        self.free_at = start + seconds * self._slowdown
        self.busy_seconds += seconds * self._slowdown
        return start, self.free_at

    def wait_until(self, moment: float) -> None:
        """Later work starts no sooner. The host does not wait."""
        self.free_at = max(self.free_at, moment)


class Clock:
    def __init__(self, card: Card) -> None:
        self.card = card
        self.stream, self.link, self.to_host, self.to_card = (Resource(card) for _ in range(4))
        self.graph_launched_at: float | None = (
            None  # during a replay: the time that emulating it takes is not the host's
        )

    def launch(self, cost: Cost) -> None:
        """It returns at once from a graph. Otherwise it takes the host's time, and no kernel runs before its launch."""
        self.stream.occupy(cost.seconds, self.graph_launched_at)
        if self.graph_launched_at is None:
            self.spend_launching(cost.launches)
            self.stream.wait_until(time.monotonic())

    def spend_launching(self, launches: int) -> None:
        figures = self.card.figures
        end = time.monotonic() + launches * figures.eager_launch_us / 1e6 * figures.slowdown
        if end - time.monotonic() > _SHORTEST_SLEEP:
            sleep_until(end)
        while time.monotonic() < end:
            pass


class EmulatedStopwatch(Stopwatch):
    def __init__(self, stream: Resource) -> None:
        self._stream, self._times = stream, [stream.next_start]
        self._busy_before = self._busy = stream.busy_seconds
        self.started = self._times[0]

    def mark(self) -> None:
        self._times.append(self._stream.next_start)
        self._busy = self._stream.busy_seconds

    def laps(self) -> list[float]:
        sleep_until(self._times[-1])
        return [after - before for before, after in pairwise(self._times)]

    def busy_seconds(self, laps: list[float]) -> float:
        return self._busy - self._busy_before
