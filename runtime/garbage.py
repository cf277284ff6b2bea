"""Tunes the garbage collector and malloc. A step makes many short-lived tuples, and a collection stalls a GPU."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters, from malloc.h


def collect_garbage_rarely() -> None:
    """Makes collections rare, and spares them all that exists now. Call it only in a process that is Outrider's own."""
    gc.freeze()
    gc.set_threshold(50_000)


def give_memory_back() -> None:
    """Returns freed memory to the system, and not only to this process's heap."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)(0)


@contextmanager
def no_collection() -> Iterator[None]:
    """Turns the collector off for a while, and leaves a host program's setting as it was."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def large_blocks_returned() -> Iterator[None]:
    """Makes malloc return large blocks to the system at once, while a process that is Outrider's own loads weights.

    Each tensor that is read is freed once it is packed, and glibc would keep holes as large as the weights in its heap.
    Afterwards malloc gets the thresholds that it would have settled on, so that activations reuse their pages.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)  # musl has no mallopt, and needs none.
    mallopt(_MMAP_THRESHOLD, 2**20)
    yield
    mallopt(_MMAP_THRESHOLD, 32 * 2**20)
    mallopt(_TRIM_THRESHOLD, 64 * 2**20)
