"""Host memory for what a CPU's decoding streams: weights and KV."""

import mmap
import resource
from contextlib import suppress

import torch

_MADV_HUGEPAGE = 14  # Linux's value. A Python built on old headers, as conda-forge's was, has no name for it.


def huge_pages(size: int) -> torch.Tensor:
    """Bytes that cost nothing until written. With ordinary pages, a stream would miss the TLB every 4 KB."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without transparent huge pages refuses the hint
        memory.madvise(_MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def untouched_pages_count() -> bool:
    """Under `ulimit -d` or `ulimit -v`, whatever is mapped counts against the process."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return any(limit != resource.RLIM_INFINITY for limit in limits)
