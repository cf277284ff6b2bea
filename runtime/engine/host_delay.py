"""Measures how long a device stands idle for no reason but the host."""

from collections import deque

_REMEMBERED_ENDS = 64


class HostDelay:
    """Work could start once its device was free and its inputs existed. Whatever it waits beyond that is the host's."""

    def __init__(self) -> None:
        self._free_at = 0.0
        self._ends: deque[float] = deque(maxlen=_REMEMBERED_ENDS)

    def note(self, moment: float) -> None:
        """Notes when something ended that later work may have waited for: another stage's work, a copy, an arrival."""
        self._ends.append(moment)

    def of(self, started: float, seconds: float, busy_seconds: float, inputs_at: float = 0.0) -> float:
        """The host's delay before and within the device's next work. Its inputs are taken to be the latest noted."""
        could_start = max(self._free_at, inputs_at, *[end for end in self._ends if end <= started])
        self._free_at = started + seconds
        if not could_start:  # Nothing has been noted before this work.
            return 0.0
        return max(0.0, started - could_start) + seconds - busy_seconds
