"""Times work on a device, and waits for that work only when the times are read."""

import time
from collections.abc import Sequence
from itertools import pairwise

import torch

from runtime.executor.commands import Span

Times = tuple[float, float, float]  # the start on the monotonic clock, the seconds, and those in which it was busy


class Stopwatch:
    """A stopwatch starts when it is made. A GPU's marks are events on the current stream."""

    transfers: Sequence[Span] = ()  # the all-reduces and sends within the timed work, if the device can tell them apart

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marked_at: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        self._marked_at.append(time.monotonic())
        if self._on_gpu:
            self._events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    def laps(self) -> list[float]:
        """The seconds from each mark to the next."""
        if not self._on_gpu:
            return [after - before for before, after in pairwise(self._marked_at)]
        self._events[-1].synchronize()
        return [before.elapsed_time(after) / 1e3 for before, after in pairwise(self._events)]

    def times(self) -> Times:
        """The times of a single lap. All of it counts as busy, since events do not show the gaps between kernels."""
        is_running = self._on_gpu and not self._events[-1].query()
        (seconds,) = self.laps()
        # Work that has only just ended may have been queued long before it started.
        started = time.monotonic() - seconds if is_running else self._marked_at[0]
        return started, seconds, seconds
