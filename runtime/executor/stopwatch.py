"""Times work on a device without waiting for it."""

import time

import torch


class Stopwatch:
    """`laps` waits for the work up to the last mark."""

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
