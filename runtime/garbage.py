"""When freed memory goes back. A step makes thousands of short-lived tuples, and a collection holds up a device."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # malloc.h


def collect_garbage_rarely() -> None:
    """For a process that is Outrider's own, once it has loaded."""
    gc.freeze()
    gc.set_threshold(50_000)


def give_memory_back() -> None:
    """What has been freed goes to the system, and not only to this process's heap."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)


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


@contextmanager
def large_blocks_returned() -> Iterator[None]:
    """For loading, in a process that is Outrider's own. Each tensor that is read is freed again once it is packed.

    glibc would keep those in its heap, where the holes come to as much again as the weights. Afterwards it has the
    thresholds that it would have settled on, so that activations reuse their pages.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)  # musl has none, and needs none
    mallopt(_MMAP_THRESHOLD, 2**20)
    yield
    mallopt(_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(_TRIM_THRESHOLD, 64 * 2**20)
