"""Host memory for what a CPU's decoding streams: weights and KV."""

import mmap
import resource
from contextlib import suppress

import torch

_MADV_HUGEPAGE = 14  # Linux's value. A Python built on old headers, as conda-forge's was, has no name for it.


def huge_pages(size: int) -> torch.Tensor:
    """Allocates `size` bytes that cost nothing until written. Streaming ordinary pages misses the TLB every 4 KB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel without transparent huge pages refuses the hint.
        memory.madvise(_MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def untouched_pages_count() -> bool:
    """Whether mapped pages count against the process before they are used, as under `ulimit -d` or `ulimit -v`."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return any(limit != resource.RLIM_INFINITY for limit in limits)
