"""An emulated card's time. The host computes values at once, and the clock says when the card would have had them."""

import time
from collections.abc import Callable

from runtime.executor.commands import Span
from runtime.executor.emulated.card import Card
from runtime.executor.emulated.roofline import Cost
from runtime.executor.stopwatch import Stopwatch, Times

_SHORTEST_SLEEP_SECONDS = 0.0003  # A shorter sleep would overshoot by more than its length.


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


class Resource:
    """A stream or a link, which does one piece of work at a time."""

    def __init__(self, slowdown: float) -> None:
        self._slowdown = slowdown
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
        """Keeps later work from starting before `moment`. The host does not wait."""
        self.free_at = max(self.free_at, moment)


class Clock:
    def __init__(self, card: Card, slowdown: float = 1.0) -> None:
        self.card = card
        self.slowdown = slowdown
        self.transfers: list[Span] = []  # the all-reduces and sends since the last stopwatch was made
        self.stream, self.link, self.to_host, self.to_card = (Resource(slowdown) for _ in range(4))
        self.graph_launched_at: float | None = None  # set while a graph is replayed

    def replay_graph(self, run: Callable[[], object]) -> None:
        """Runs a graph's Python. All its kernels count as launched at once, however long the host takes over them."""
        self.spend_launching(1)
        self.graph_launched_at = time.monotonic()
        run()
        self.graph_launched_at = None

    def launch(self, cost: Cost) -> None:
        """Queues kernels. Outside a graph, each takes the host's time too, and none runs before it is launched."""
        _, end = self.stream.occupy(cost.seconds, self.graph_launched_at)
        if summing := cost.all_reduce_seconds * self.slowdown:  # A forward's all-reduces are drawn as one, at its end.
            self.transfers.append(Span("all-reduce", end - summing, summing))
        if self.graph_launched_at is None:
            self.spend_launching(cost.launches)
            self.stream.wait_until(time.monotonic())

    def spend_launching(self, launches: int) -> None:
        end = time.monotonic() + launches * self.card.eager_launch_us / 1e6 * self.slowdown
        if end - time.monotonic() > _SHORTEST_SLEEP_SECONDS:
            sleep_until(end)
        while time.monotonic() < end:
            pass


class EmulatedStopwatch(Stopwatch):
    def __init__(self, clock: Clock) -> None:
        self._stream = stream = clock.stream
        self.transfers = clock.transfers = []
        self._started = stream.next_start
        self._busy_before = stream.busy_seconds

    def mark(self) -> None:
        self._ended = self._stream.next_start
        self._busy = self._stream.busy_seconds - self._busy_before

    def times(self) -> Times:
        sleep_until(self._ended)
        return self._started, self._ended - self._started, self._busy
