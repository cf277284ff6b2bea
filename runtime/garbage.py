"""Keeps Python's collector off the devices' path. A step makes thousands of short-lived tuples, and no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def collect_garbage_rarely() -> None:
    """For a process that is Outrider's own, once it has loaded."""
    gc.freeze()
    gc.set_threshold(50_000)


@contextmanager
def no_collection() -> Iterator[None]:
    """It leaves a host program's settings as they were."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
