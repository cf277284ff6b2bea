"""How a child shows that it is alive, and notices that its own work has hung.

A process that is stopped falls silent, which its supervisor sees. One that is stuck on its device or on a peer
still has the thread that runs `watch`, which gives the process up once any work is overdue.
"""

import os
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

START_SECONDS = 1800  # the seconds allowed for work whose time cannot be guessed: loading, and a first forward
_allowed: dict[Hashable, float] = {}  # the seconds that each piece of work under way may take


def patience() -> float:
    """The seconds of silence after which a process is taken to have hung."""
    text = os.environ.get("OUTRIDER_WORKER_TIMEOUT_S", "60")
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise ValueError(f"OUTRIDER_WORKER_TIMEOUT_S must be a number of seconds, up to a million, not {text!r}")


def begin(work: Hashable, seconds: float) -> None:
    _allowed[work] = seconds


def end(work: Hashable) -> None:
    _allowed.pop(work, None)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    begin(work := object(), seconds)
    try:
        yield
    finally:
        end(work)


def watch(beat: Callable[[], None], interval: float) -> None:
    """Beats until some work is overdue, and then raises TimeoutError.

    Time is counted in beats, so a whole job that is suspended for a while is not taken to have hung.
    """
    beats: dict[Hashable, int] = {}
    while True:
        allowed = dict(_allowed)
        beats = {work: beats.get(work, -1) + 1 for work in allowed}
        for work, seconds in allowed.items():
            if beats[work] * interval >= seconds:
                raise TimeoutError(f"it made no progress for {seconds:.0f} s")
        beat()
        time.sleep(interval)
