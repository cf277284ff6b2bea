"""Times work on a device without waiting for it."""

import time
from itertools import pairwise

import torch


class Stopwatch:
    """`laps` waits for the work up to the last mark."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.mark()
        self.started = self._times[0]  # on the monotonic clock

    def mark(self) -> None:
        self._times.append(time.monotonic())
        if self._on_gpu:
            self._events.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    def busy_seconds(self, laps: list[float]) -> float:
        """A device's events do not show the gaps between its kernels."""
        return sum(laps)

    def laps(self) -> list[float]:
        if not self._on_gpu:
            return [after - before for before, after in pairwise(self._times)]
        still_running = not self._events[-1].query()
        self._events[-1].synchronize()
        laps = [before.elapsed_time(after) / 1e3 for before, after in pairwise(self._events)]
        if still_running:  # so it has just ended, and may have been queued for long
            self.started = time.monotonic() - sum(laps)
        return laps
